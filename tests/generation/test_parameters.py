"""Each parameter means what it means in transformers, whatever shares the batch."""

import json
import shutil

import pytest

import carpool
from support.in_process import shared_model
from support.oracle import oracle, token_ids
from support.parameter_cases import DETERMINISTIC, OFTEN_ENDS
from support.tiny_models import CONTEXT

PROMPT = "a prompt"


@pytest.fixture
def model(tiny):
    return shared_model(tiny())


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "t5"])
def test_all_at_once_each_as_alone(tiny, name):
    prompts = [f"{PROMPT} {number}" for number in range(len(DETERMINISTIC))]
    results = shared_model(tiny(name)).generate(prompts, DETERMINISTIC, details=True)
    for prompt, options, result in zip(prompts, DETERMINISTIC, results, strict=True):
        got = [token_ids(one) for one in (result if isinstance(result, list) else [result])]
        assert got == oracle(tiny(name)).sequences(prompt, **options), options


@pytest.mark.parametrize(
    "config",
    [
        {"repetition_penalty": 1.7, "eos_token_id": OFTEN_ENDS, "min_new_tokens": 9},
        {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "early_stopping": True},
        {"forced_bos_token_id": 9, "forced_eos_token_id": 2, "num_beams": 2},
        {"suppress_tokens": list(range(100, 200)), "begin_suppress_tokens": list(range(100))},
        {"bad_words_ids": [[n] for n in range(4, 99)] + [[n, n] for n in range(99, 260)]},
        {"encoder_no_repeat_ngram_size": 1},
    ],
)
def test_defaults_come_from_the_generation_config(tiny, tmp_path, config):
    folder = with_generation_config(tiny("bart"), tmp_path, config)
    prompt = list(range(4, 200))
    result = carpool.load(folder).generate(prompt, details=True)
    assert token_ids(result) == oracle(folder).ids(prompt)


def test_beam_scores_are_renormalised_if_the_config_says_so(tiny, tmp_path):
    config = {"num_beams": 3, "suppress_tokens": list(range(4, 200))}
    plain = with_generation_config(tiny(), tmp_path / "plain", config)
    folder = with_generation_config(tiny(), tmp_path, config | {"renormalize_logits": True})
    result = carpool.load(folder).generate(PROMPT, details=True)
    assert token_ids(result) == oracle(folder).ids(PROMPT) != oracle(plain).ids(PROMPT)


def with_generation_config(source, tmp_path, config):
    folder = shutil.copytree(source, tmp_path / "model")
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


def first_tokens(model, **parameters):
    results = model.generate(
        [PROMPT] * 400, max_new_tokens=1, details=True, temperature=50, **parameters
    )
    return {token_ids(result)[0] for result in results}


@pytest.mark.parametrize("off", [0, -1, None])
def test_top_k_is_50_unless_turned_off_in_the_body_or_the_config(tiny, model, tmp_path, off):
    assert len(first_tokens(model)) <= 50
    assert len(first_tokens(model, top_k=off)) > 100
    folder = with_generation_config(tiny(), tmp_path, {"top_k": off, "do_sample": True})
    assert len(first_tokens(carpool.load(folder))) > 100


def test_presence_and_frequency_penalties_count_only_new_tokens(tiny, model):
    plain = oracle(tiny())
    prompt, new = plain.encode(PROMPT), []
    for _ in range(40):
        output = plain.model(plain.model.dummy_inputs["input_ids"].new_tensor([prompt + new]))
        scores = output.logits[0, -1].detach()
        for token in set(new):
            scores[token] -= -1.5 + 0.7 * new.count(token)
        new.append(int(scores.argmax()))
    options = {"max_new_tokens": 40, "ignore_eos": True, "details": True}
    result = model.generate(PROMPT, presence_penalty=-1.5, frequency_penalty=0.7, **options)
    assert token_ids(result) == new != token_ids(model.generate(PROMPT, **options))


def test_stop_tokens_and_ignore_eos(model):
    free = token_ids(model.generate(PROMPT, details=True, ignore_eos=True))
    end = free.index(free[4]) + 1
    stopped, ended, ignored = model.generate(
        [PROMPT] * 3,
        [
            {"stop_token_ids": [free[4]]},
            {"eos_token_id": free[4]},
            {"eos_token_id": free[4], "ignore_eos_token": True},
        ],
        details=True,
    )
    assert [token_ids(r) for r in (stopped, ended, ignored)] == [free[:end], free[:end], free]
    reasons = [result["details"]["finish_reason"] for result in (stopped, ended, ignored)]
    assert reasons == ["stop_sequence", "eos_token", "length"]


def test_the_default_length_is_30_or_the_room_left_or_the_operators(tiny, model):
    def length(model, prompt, **parameters):
        return len(token_ids(model.generate(prompt, details=True, ignore_eos=True, **parameters)))

    assert length(model, PROMPT) == 30
    assert length(model, PROMPT, min_new_tokens=40) == 40
    assert length(model, "x" * (CONTEXT - 4)) == 4
    assert length(shared_model(tiny(), default_max_new_tokens=7), PROMPT) == 7


@pytest.mark.parametrize(
    ("prompt", "parameters", "message"),
    [
        ("x" * CONTEXT, {}, "256 tokens, too many for the limit of 256 tokens .max_model_len."),
        ("x" * 10**6, {}, "1000000 characters, far over the limit of 256"),
        ("x" * 250, {"max_new_tokens": 7}, "ask for at most 6"),
        ("x", {"max_new_tokens": 999, "truncate": True}, "pass the limit of 256"),
        ("x" * 9, {"max_length": 9}, "counts the prompt, which has 9 tokens"),
        ("x", {"max_length": 999}, "max_length is 999, which passes the limit of 256"),
        ("x", {"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens .5. is above"),
        ("x", {"num_return_sequences": 2}, "needs do_sample or num_beams"),
        ("x", {"num_return_sequences": 3, "num_beams": 2}, "is above num_beams"),
        ("x", {"eos_token_id": 999999}, "eos_token_id has token id 999999; ids run from 0 to 259"),
        ([5, 260], {}, "the prompt has token id 260"),
        ("\ud800", {}, "half a surrogate pair"),
        ("", {}, "the prompt is empty"),
        (7, {}, "must be a string or a list of token ids, not 7"),
    ],
    ids=lambda value: str(value)[:30].encode(errors="replace").decode(),
)
def test_what_cannot_be_done_is_refused_by_name(model, prompt, parameters, message):
    with pytest.raises(carpool.BadRequest, match=message):
        model.generate(prompt, **parameters)


def test_truncation_keeps_a_decoders_end_and_an_encoders_start(tiny, model):
    long = "start " + "x" * 400 + " end"
    plain = oracle(tiny())
    assert token_ids(model.generate(long, truncate=9, details=True)) == plain.ids(long[-9:])
    by_operator = shared_model(tiny(), truncate=True).generate(long, max_new_tokens=6, details=True)
    assert token_ids(by_operator) == plain.ids(long[-250:], max_new_tokens=6)
    encoded = shared_model(tiny("bart")).generate(long, truncate=True, details=True)
    assert token_ids(encoded) == oracle(tiny("bart")).ids(long[:CONTEXT])
