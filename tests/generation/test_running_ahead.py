"""A GPU's order of work on a CPU: each pass is launched before the last one's tokens are known."""

import random

import pytest

from carpool.generation import passes
from carpool.runner import builder, local
from support.in_process import answers, ask, assert_no_leak, finish, load_service, submit
from support.oracle import oracle

CHOICES = [
    {},
    {"stop": ["a", "e", "1"]},
    {"stop_token_ids": list(range(60, 90))},
    {"min_new_tokens": 5, "no_repeat_ngram_size": 2},
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "presence_penalty": -0.5},
    {"temperature": 0.9, "top_p": 0.8, "seed": 1, "n": 2},
    {"num_beams": 3, "repetition_penalty": 1.2},
    {"num_beams": 5},
    {"grammar": {"type": "regex", "value": "[a-c]{2,9}x"}},
    {"logit_bias": {"70": 100}},  # Its text repeats, so it is drafted.
]
# There is so little memory that rows are preempted, and prompts take several passes.
TIGHT = {"kv_cache_mb": 0.06, "max_batch_inputs": 8, "max_batch_tokens": 24}


@pytest.fixture(scope="module")
def ahead(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "is_asynchronous", lambda device: True)
        return load_service(tiny(), **TIGHT)


@pytest.fixture(scope="module")
def in_turn(tiny):
    return load_service(tiny(), speculation=False)


@pytest.fixture(autouse=True, params=[1, 3, 99])
def rows_from_which_passes_launch_early(request, monkeypatch):
    monkeypatch.setattr(passes, "_EARLY_LAUNCH_ROWS", request.param)


@pytest.fixture
def plans(ahead, monkeypatch):
    seen, submit_plan = [], ahead.engine.runner.submit
    monkeypatch.setattr(
        ahead.engine.runner, "submit", lambda plan: [seen.append(plan), submit_plan(plan)]
    )
    return seen


def random_body(chance):
    prompt = chance.choice(["", "a shared start of two blocks or so: "])
    prompt += "".join(chance.choices("abc xyz", k=chance.randint(1, 20)))
    parameters = chance.choice(CHOICES)
    if parameters.get("num_beams"):
        prompt = prompt[-8:]
    return ask(prompt, max_new_tokens=chance.choice([5, 6, 20]), **parameters)


@pytest.mark.parametrize("seed", range(8))
def test_every_answer_is_what_it_is_alone_amid_arrivals_and_cancellations(
    ahead, in_turn, plans, seed
):
    chance, kept = random.Random(seed), {}
    for _ in range(14):
        body = random_body(chance)
        request = submit(ahead, body)
        kept[request] = body
        for _ in range(chance.choice([0, 1, 4])):
            ahead.step()
        if chance.random() < 0.2:
            ahead.drop(gone := chance.choice(list(kept)))
            del kept[gone]
    finish(ahead)
    for request, body in kept.items():
        alone = submit(in_turn, body)
        finish(in_turn)
        assert not request.jobs[0].error
        assert request.jobs[0].answers == alone.jobs[0].answers, body
    assert any(plan.has_pending_tokens for plan in plans)
    assert_no_leak(ahead)


def test_it_adds_no_pass_and_drafts_still_save_some(ahead, plans):
    answers(ahead, ask("a", max_new_tokens=7, ignore_eos=True, no_repeat_ngram_size=1))
    assert [plan.has_pending_tokens for plan in plans] == [False] + [True] * 6
    plans.clear()
    answers(ahead, ask("a", max_new_tokens=60, logit_bias={"70": 100}))
    assert len(plans) < 30


@pytest.mark.parametrize("call", range(1, 4))
@pytest.mark.parametrize("stage", ["forward", "sampler", "collect"])
def test_an_error_at_any_stage_costs_nobody_an_answer(ahead, tiny, monkeypatch, stage, call):
    owner, name = {
        "forward": (ahead.engine.runner.model, "logits"),
        "sampler": (local, "start_sampling"),
        "collect": (local.PendingTokens, "read"),
    }[stage]
    real, calls = getattr(owner, name), []

    def failing_once(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise ValueError
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing_once)
    monkeypatch.setattr(ahead.engine._passes, "_careful_passes", 0)
    prompts = [f"{stage} {call}", "a longer one, of two blocks"]
    (results,) = answers(ahead, ask(prompts))
    assert [result["generated_text"] for result in results] == list(
        map(oracle(tiny()).text, prompts)
    )
    assert len(calls) > call
    assert_no_leak(ahead)
