"""On vLLM, a parameter means what it means in transformers, or is refused by name."""

import json
import os
import re

import jsonschema
import pytest
import torch

import carpool
from carpool.backends.vllm import parameters as vllm_parameters
from support.in_process import answers, ask, finish, load_service, submit
from support.on_vllm import QUICK, vllm_processes
from support.oracle import oracle, token_ids
from support.parameter_cases import DETERMINISTIC
from support.servers import is_gone, wait_until

PROMPT = "a prompt"
ENDLESS = {"max_new_tokens": 240, "ignore_eos": True}
SLOTS = 16
REFUSED = [
    {"num_beams": 2},
    {"no_repeat_ngram_size": 2},
    {"do_sample": True, "typical_p": 0.5},
    {"min_p": 0.1, "top_p": 0.5},
    {"temperature": 0.001},
    {"temperature": 2.01},
    {"eos_token_id": list(range(129)), "min_new_tokens": 2},
]


@pytest.fixture(scope="module")
def service(folder):
    service = load_service(folder, **QUICK, max_batch_inputs=SLOTS)
    yield service
    processes = vllm_processes(os.getpid())
    service.close()
    wait_until(lambda: all(map(is_gone, processes)), seconds=5)


@pytest.fixture
def model(service):
    return carpool.Model(service)


def next_logits(folder, ids):
    return oracle(folder).model(torch.tensor([ids])).logits[0, -1].detach()


def test_all_at_once_each_as_alone_or_refused(model, folder):
    prompts = [f"{PROMPT} {number}" for number in range(len(DETERMINISTIC))]
    results = model.generate(prompts, DETERMINISTIC, details=True)
    for prompt, options, result in zip(prompts, DETERMINISTIC, results, strict=True):
        if options.keys() & {"num_beams", "no_repeat_ngram_size"}:
            assert (result["code"], "the vllm back end" in result["error"]) == (400, True)
        else:
            assert token_ids(result) == oracle(folder).ids(prompt, **options), options


def test_each_refusal_names_the_back_end_and_costs_only_its_input(model, folder):
    *refused, good = model.generate([PROMPT] * (len(REFUSED) + 1), [*REFUSED, {}])
    for result, refusal in zip(refused, vllm_parameters.REFUSALS, strict=False):
        assert result["code"] == 400
        assert f"vllm back end cannot honour {refusal.what.replace('`', '')}" in result["error"]
    assert good["generated_text"] == oracle(folder).text(PROMPT)


@pytest.mark.parametrize(
    ("prompt", "parameters", "message"),
    [
        ("x" * 256, {}, "too many for the limit of 256"),
        ([5, 260], {}, "the prompt has token id 260"),
        ("x", {"logit_bias": {"260": 1}}, "token id 260"),
        ("x", {"stop_token_ids": [999]}, "token id 999"),
        ("x", {"grammar": {"type": "regex", "value": "(open"}}, "grammar"),
    ],
    ids=["long", "token", "bias", "stop token", "grammar"],
)
def test_a_bad_input_never_reaches_vllm(service, model, monkeypatch, prompt, parameters, message):
    monkeypatch.setattr(service.engine, "add", lambda _: pytest.fail("it reached the engine"))
    with pytest.raises(carpool.BadRequest, match=message):
        model.generate(prompt, **parameters)


def test_what_vllm_itself_refuses_is_a_400(model, folder, monkeypatch):
    usual = vllm_parameters.sampling_arguments
    with monkeypatch.context() as patch:
        patch.setattr(vllm_parameters, "sampling_arguments", lambda p: usual(p) | {"top_p": 7})
        with pytest.raises(carpool.BadRequest, match="vllm back end refuses this input: top_p"):
            model.generate(PROMPT)
    assert model.generate(PROMPT)["generated_text"] == oracle(folder).text(PROMPT)


def test_the_last_position_of_the_context_is_used(model, folder):
    result = model.generate("x" * 252, details=True)
    assert token_ids(result) == oracle(folder).ids("x" * 252, max_new_tokens=4)


def test_presence_and_frequency_penalties_and_a_bias(model, folder):
    prompt, new = oracle(folder).encode(PROMPT), []
    for _ in range(30):
        scores = next_logits(folder, prompt + new)
        scores[77] += 4
        for token in set(new):
            scores[token] -= -1.5 + 0.7 * new.count(token)
        new.append(int(scores.argmax()))
    options = {"presence_penalty": -1.5, "frequency_penalty": 0.7, "logit_bias": {"77": 4}}
    assert token_ids(model.generate(PROMPT, ignore_eos=True, details=True, **options)) == new


def test_log_probabilities_are_the_models_own(model, folder):
    options = {"max_new_tokens": 1, "top_n_tokens": 3, "temperature": 2, "repetition_penalty": 2}
    details = model.generate(PROMPT, details=True, **options)["details"]
    expected = next_logits(folder, oracle(folder).encode(PROMPT)).log_softmax(dim=0)
    (token,), (likeliest,) = details["tokens"], details["top_tokens"]
    assert token["log_prob"] == pytest.approx(float(expected[token["id"]]), abs=1e-3)
    assert [each["id"] for each in likeliest] == expected.topk(3).indices.tolist()


def test_top_k_is_50_unless_turned_off(model):
    def first_tokens(**parameters):
        options = {"max_new_tokens": 1, "details": True, "temperature": 2} | parameters
        return {token_ids(result)[0] for result in model.generate([PROMPT] * 200, **options)}

    assert 30 < len(first_tokens()) <= 50 < len(first_tokens(top_k=0))


def test_a_seed_repeats_beside_rows_that_have_none(model):
    seeded = {"temperature": 2, "seed": 7, "n": 3, "ignore_eos": True}
    alone = model.generate(PROMPT, **seeded)
    crowded = model.generate([PROMPT] * 3, [{"do_sample": True}, seeded, {}])
    assert crowded[1] == alone
    assert len({answer["generated_text"] for answer in alone}) == 3
    drawn = model.generate(PROMPT, temperature=2, details=True)
    again = model.generate(PROMPT, temperature=2, details=True, seed=drawn["details"]["seed"])
    assert token_ids(again) == token_ids(drawn)


def test_stop_tokens_and_ignore_eos(model):
    free = token_ids(model.generate(PROMPT, details=True, ignore_eos=True))
    end = free.index(free[4]) + 1
    options = [{"stop_token_ids": [free[4]]}, {"eos_token_id": free[4]}]
    options += [{"eos_token_id": free[4], "ignore_eos": True}]
    results = model.generate([PROMPT] * 3, options, details=True)
    assert list(map(token_ids, results)) == [free[:end], free[:end], free]


def test_the_models_end_token_ends_nothing_if_the_caller_names_another(model):
    options = {"eos_token_id": 9, "logit_bias": {"2": 100}, "max_new_tokens": 3}
    assert token_ids(model.generate(PROMPT, details=True, **options)) == [2, 2, 2]


def test_constrained_and_free_rows_share_a_batch(model, folder):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Köln"]}}}
    schema |= {"required": ["city"], "additionalProperties": False}
    choices, sampled = ["yes", 'a "quoted" no', "größer|.*"], {"temperature": 2, "n": 4}
    as_json, dates, chosen, free = model.generate(
        [PROMPT] * 4,
        [
            {"grammar": {"type": "json", "value": schema}},
            {"grammar": {"type": "regex", "value": "[0-9]{4}-[0-9]{2}"}, **sampled},
            {"grammar": {"type": "choice", "value": choices}, **sampled},
            {},
        ],
    )
    jsonschema.validate(json.loads(as_json["generated_text"]), schema)
    assert all(re.fullmatch(r"\d{4}-\d{2}", date["generated_text"]) for date in dates)
    assert {choice["generated_text"] for choice in chosen} <= set(choices)
    assert free["generated_text"] == oracle(folder).text(PROMPT)


def test_a_prefix_is_reused_only_under_the_same_salt(service):
    def reused(salt):
        request = submit(service, ask("salted " * 8, max_new_tokens=1, cache_salt=salt))
        finish(service)
        return request.jobs[0].cached_tokens

    assert [reused("a"), reused("a"), reused("b")] == [0, 32, 0]


def test_a_deadline_ends_an_answer_with_what_it_has(service):
    (result,) = answers(service, ask(PROMPT, deadline_ms=1, details=True, **ENDLESS))
    assert result["deadline_exceeded"]
    assert result["details"]["generated_tokens"] < 240


def test_a_newcomer_passes_a_long_list_which_is_then_cancelled(service, folder):
    crowd = submit(service, ask([f"row {n}" for n in range(4 * SLOTS)], **ENDLESS))
    service.step()
    newcomer = submit(service, ask(PROMPT, max_new_tokens=3))
    while not newcomer.jobs[0].done:
        service.step()
    assert not any(job.done for job in crowd.jobs)
    service.drop(crowd)
    assert not service.busy

    # vLLM has as many rows as Carpool has slots, so these run together only if it freed its own.
    (results,) = answers(service, ask([PROMPT] * (SLOTS - 1), details=True))
    assert {tuple(token_ids(result)) for result in results} == {tuple(oracle(folder).ids(PROMPT))}
    assert max(result["details"]["peak_batch_size"] for result in results) == SLOTS - 1


def test_map_keeps_the_order(model, folder):
    prompts = [f"row {number}" for number in range(5 * SLOTS)]
    texts = [result["generated_text"] for result in model.map(prompts, max_new_tokens=2)]
    assert texts == [oracle(folder).text(prompt, max_new_tokens=2) for prompt in prompts]
