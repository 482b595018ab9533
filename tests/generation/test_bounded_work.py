"""The Python work of a step grows neither with the context nor with a parameter's size."""

import itertools
import random

import pytest

from support import tiny_models
from support.counting import lines_run
from support.in_process import ask, finish, load_service, shared_model, submit
from support.oracle import oracle, token_ids

VOCAB = 3000
_choose = random.Random(0).choices


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    tiny_models.save("llama", folder, vocab_size=VOCAB, max_position_embeddings=4096)
    return str(folder)


@pytest.fixture(scope="module")
def service(folder):
    return load_service(folder, speculation=False, max_batch_tokens=4096)


def options(size):
    """Each parameter that has a size, at its limit if `size` is 1,024."""
    ids = list(range(1000, 1000 + size))
    return [
        {"repetition_penalty": 1.3},
        {"presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"no_repeat_ngram_size": max(2, size // 2)},
        {"logit_bias": dict.fromkeys(ids, 0.1)},
        {"stop_token_ids": ids, "eos_token_id": [token + 900 for token in ids]},
        {"stop": [f"{n:\x01>{size}}" for n in range(max(1, size // 16))]},
        {"num_beams": 4},
        {"do_sample": True, "seed": 1, "top_p": 0.9},
    ]


def lines_per_step(service, context, parameters):
    prompt = _choose(range(4, VOCAB), k=context)
    request = submit(service, ask([prompt], min_new_tokens=40, max_new_tokens=40, **parameters))
    for _ in range(4):
        service.step()
    lines = min(lines_run(service.step) for _ in range(4))
    service.drop(request)
    return lines


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(range(8), 2)))
def test_every_pair_of_parameters_at_their_limits(service, first, second):
    small, large = options(16), options(1024)
    short = lines_per_step(service, 32, small[first] | small[second])
    long = lines_per_step(service, 3008, large[first] | large[second])
    assert long < 1.25 * short


def test_a_step_of_beam_search_is_linear_in_the_beams(service):
    few, many = (lines_per_step(service, 32, {"num_beams": width}) for width in (16, 128))
    assert many < 8 * few


def test_proposing_drafts_does_not_read_the_context_in_python(folder):
    service = load_service(folder, max_batch_tokens=4096)

    def first_decode_step(context):
        request = submit(service, ask([random.Random(1).sample(range(4, VOCAB), context)]))
        service.step()
        lines = lines_run(service.step)
        service.drop(request)
        return lines

    assert first_decode_step(2900) < 1.5 * first_decode_step(20)


def test_the_text_of_many_long_beams_is_written_over_several_steps(service):
    parameters = {"num_beams": 16, "n": 16, "top_n_tokens": 20, "ignore_eos": True}
    (job,) = submit(service, ask("a", max_new_tokens=40, **parameters)).jobs
    written = [0]
    while service.busy:
        service.step()
        written.append(sum(len(answer.tokens) for answer in job.answers))
    assert written[-1] == 16 * 40
    assert max(after - before for before, after in itertools.pairwise(written)) <= 200


def test_answers_that_wait_share_one_copy_of_their_prompt(service):
    submit(service, ask([[7] * 1000], n=128, do_sample=True, max_new_tokens=1))
    assert len({id(waiting.rows[0].tokens) for waiting in service.engine._by_sequence}) == 1
    finish(service)


@pytest.mark.parametrize("size", [1, 2, 3, 9])
@pytest.mark.parametrize("num_beams", [1, 3])
def test_ngram_bans_are_those_of_transformers(tiny, size, num_beams):
    model = shared_model(tiny())
    parameters = {"no_repeat_ngram_size": size, "num_beams": num_beams, "max_new_tokens": 60}
    for prompt in ("a", "abababababababababab"):
        result = model.generate(prompt, details=True, **parameters)
        assert token_ids(result) == oracle(tiny()).ids(prompt, **parameters)


def test_beams_among_hundreds_of_end_tokens_are_those_of_transformers(tiny):
    parameters = {"eos_token_id": list(range(4, 200)), "num_beams": 4, "max_new_tokens": 12}
    parameters |= {"length_penalty": 3.0, "early_stopping": "never"}
    result = shared_model(tiny()).generate("hello", details=True, **parameters)
    assert token_ids(result) == oracle(tiny()).ids("hello", **parameters)
