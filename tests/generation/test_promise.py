"""Any mix of requests gives each input the answer it would get alone."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.kernels.cpu import library
from carpool.protocol.wire import RawRequest
from support.in_process import (
    answers,
    ask,
    assert_no_leak,
    finish,
    shared_model,
    shared_service,
    submit,
)
from support.oracle import oracle, token_ids

STORY = "It was the best of batches, it was the worst of batches, it was fine."
GOOD = st.sampled_from([1, 7, 16, 17, 33, 48, 60]).map(lambda length: STORY[:length])
BAD = st.sampled_from(["", None, 3, "x" * 300])
OPTIONS = st.sampled_from(
    [
        {"max_new_tokens": 1},
        {"max_new_tokens": 30},
        {"max_new_tokens": 9, "repetition_penalty": 1.4},
        {"max_new_tokens": 8, "num_beams": 2},
        {"max_new_tokens": 25, "temperature": 0.9, "seed": 3},
    ]
)
REQUEST = st.tuples(st.lists(GOOD | GOOD | BAD, min_size=1, max_size=4), OPTIONS) | st.none()
TRAFFIC = st.lists(st.tuples(REQUEST, st.integers(0, 8)), min_size=1, max_size=5)

# 160 tokens: a tiny Llama's take 384 bytes each.
CRAMPED = {"kv_cache_mb": 160 * 384 / 2**20, "max_batch_tokens": 24}
SETUPS = {
    "roomy": ("llama", {}),
    "cramped": ("llama", CRAMPED),
    "few slots": ("mistral", {"max_batch_inputs": 3}),
    "padded": ("llama", {"packing": False, "max_batch_inputs": 4}),
    "encoder-decoder": ("t5", {"max_batch_inputs": 4}),
    "default precision": ("llama", CRAMPED | {"dtype": "auto"}),
    "int8": ("qwen3", {"max_batch_inputs": 3, "max_batch_tokens": 24, "quantize": "int8"}),
}


@pytest.fixture(autouse=True)
def as_with_vnni(monkeypatch):
    """Then `dtype=auto` multiplies 16-bit integers, which the kernels can do on any CPU."""
    library.kernels()
    monkeypatch.setattr(library, "target", lambda: "VNNI")


def scored(result):
    return [(token["id"], token["log_prob"]) for token in result["details"]["tokens"]]


def assert_as_alone(result, folder, prompt, options, chosen):
    """With rounded weights, the oracle is Carpool on that one input, bit for bit."""
    if precision := {name: chosen[name] for name in ("dtype", "quantize") if name in chosen}:
        model = shared_model(folder, **precision)
        assert " weights" in model._service.engine.runner.info.summary
        assert scored(result) == scored(model.generate(prompt, details=True, **options))
    else:
        assert token_ids(result) == alone(folder, prompt, options)


def alone(folder, prompt, options):
    if "seed" in options:
        return token_ids(shared_model(folder).generate(prompt, details=True, **options))
    return oracle(folder).ids(prompt, **options)


@pytest.mark.parametrize("setup", SETUPS)
@settings(max_examples=40)
@given(traffic=TRAFFIC)
def test_any_mix(tiny, setup, traffic):
    name, chosen = SETUPS[setup]
    service = shared_service(tiny(name), **chosen)
    requests = []
    for sent, pause in traffic:
        body = ask(sent[0], details=True, **sent[1]) if sent else RawRequest(b'{"inputs": [')
        requests.append(submit(service, body))
        for _ in range(pause):
            service.step()
    finish(service)
    assert_no_leak(service)

    for (sent, _), request in zip(traffic, requests, strict=True):
        reply = request.reply(request.jobs)
        prompts, options = sent or ([], {})
        is_good = [isinstance(prompt, str) and 0 < len(prompt) < 100 for prompt in prompts]
        assert reply.status == (200 if any(is_good) else 400)
        if any(is_good):
            for prompt, good, result in zip(prompts, is_good, json.loads(reply.body), strict=True):
                if good:
                    assert_as_alone(result, tiny(name), prompt, options, chosen)
                else:
                    assert result["code"] == 400


def test_the_cramped_pool_really_preempts(tiny):
    service = shared_service(tiny(), **CRAMPED)
    before = service.engine.scheduler.preemptions
    prompts = [f"{number} {STORY[:20]}" for number in range(8)]
    (results,) = answers(service, ask(prompts, details=True))
    assert service.engine.scheduler.preemptions > before
    assert [token_ids(result) for result in results] == [oracle(tiny()).ids(p) for p in prompts]


def test_an_input_too_long_for_the_pool_is_told_which_setting(tiny):
    (result,) = answers(shared_service(tiny(), **CRAMPED), ask("x" * 200))
    assert "limit of 160 tokens (kv_cache_mb)" in result["error"]
