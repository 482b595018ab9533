"""Passes that raise, run out of memory or give NaN."""

import math

import pytest
import torch

import carpool
from carpool.plans.forward import PackedPlan
from carpool.scheduler import backoff
from carpool.scheduler.cost_model import CostModel
from support.in_process import (
    answers,
    ask,
    assert_no_leak,
    events,
    finish,
    load_service,
    replies,
    submit,
)
from support.oracle import oracle

PATHS = pytest.mark.parametrize("path", [{}, {"packing": False}], ids=["packed", "padded"])
POISON = 3  # The id of <unk>, which no text in these tests has.


def rows_of(plan):
    return [span.tokens for span in plan.spans] if isinstance(plan, PackedPlan) else plan.tokens


def sabotage(service, before):
    model = service.engine.runner.model
    real = model.logits

    def logits(plan):
        before(rows_of(plan))
        return real(plan)

    model.logits = logits


def alone(tiny, prompts):
    return [{"generated_text": oracle(tiny()).text(prompt)} for prompt in prompts]


@PATHS
def test_an_input_that_raises_fails_alone(tiny, path):
    def raise_on_poison(rows):
        if any(POISON in row for row in rows):
            raise ValueError("secret detail")

    service = load_service(tiny(), **path)
    sabotage(service, raise_on_poison)
    running = submit(service, ask("running"))
    service.step()
    ((first, bad, last),) = answers(service, ask(["first", [9, POISON, 9], "last"]))
    assert bad == {"error": "generation raised ValueError; see the server's log", "code": 500}
    earlier = {"generated_text": running.jobs[0].answers[0].text}
    assert [earlier, first, last] == alone(tiny, ["running", "first", "last"])
    assert_no_leak(service)


@PATHS
def test_out_of_memory_splits_the_batch_and_is_remembered(tiny, path):
    failures = []

    def overflow(rows):
        if len(rows) > 4:
            failures.append(len(rows))
            raise torch.OutOfMemoryError("CUDA out of memory")

    service = load_service(tiny(), **path)
    sabotage(service, overflow)
    prompts = [f"prompt {n}" for n in range(16)]
    assert answers(service, ask(prompts)) == [alone(tiny, prompts)]
    assert failures
    failures.clear()
    assert answers(service, ask(prompts), ask("one")) == [
        alone(tiny, prompts),
        *alone(tiny, ["one"]),
    ]
    assert not failures
    assert_no_leak(service)


@PATHS
def test_only_an_input_that_cannot_fit_alone_fails(tiny, path):
    def overflow(rows):
        if any(POISON in row for row in rows):
            raise MemoryError

    service = load_service(tiny(), **path)
    sabotage(service, overflow)
    ((bad, good),) = answers(service, ask([[POISON] * 40, "good"]))
    assert (bad["code"], [good]) == (413, alone(tiny, ["good"]))
    assert service.engine.scheduler.max_rows > 1, "one hopeless input has ended batching"


def test_nan_stays_with_its_input_even_after_its_blocks_are_reused(tiny):
    service = load_service(tiny(), kv_cache_mb=0.05)
    with torch.inference_mode():
        service.engine.runner.model.forward.decoder.embed.weight[POISON] = math.nan
    prefix = "a shared start of two whole blocks"
    poisoned = [*oracle(tiny()).encode(prefix), POISON]
    ((bad, good),) = answers(service, ask([poisoned, "good"]))
    assert (bad["code"], [good]) == (500, alone(tiny, ["good"]))
    later = ["a", prefix, "bcdef"]
    assert answers(service, ask(later)) == [alone(tiny, later)]


def test_nan_that_has_leaked_into_a_shared_prefix_fails_only_its_own_input(tiny):
    """torch's attention multiplies masked values by zero, so a NaN reaches earlier tokens too."""
    service = load_service(tiny(), native_kernels=False)
    with torch.inference_mode():
        service.engine.runner.model.forward.decoder.embed.weight[POISON] = math.nan
    prefix = "a shared start of two whole blocks"
    ((bad, good),) = answers(service, ask([[*oracle(tiny()).encode(prefix), POISON], prefix]))
    assert (bad["code"], [good]) == (500, alone(tiny, [prefix]))
    assert service.engine.scheduler.preemptions == 3, "the NaN did not reach the good input"
    assert answers(service, ask(prefix)) == alone(tiny, [prefix])


@pytest.mark.parametrize("fault", ["nan", "exception"])
def test_a_bad_input_costs_the_others_no_kv_and_no_cached_prefix(tiny, fault):
    def raise_on_poison(rows):
        if fault == "exception" and any(POISON in row for row in rows):
            raise ValueError

    service = load_service(tiny(), speculation=False)
    sabotage(service, raise_on_poison)
    with torch.inference_mode():
        service.engine.runner.model.forward.decoder.embed.weight[POISON] = math.nan
    prefix = "a shared start of two whole blocks"
    answers(service, ask(prefix))
    running = submit(service, ask("running"))
    service.step()
    bad = submit(service, ask([[*oracle(tiny()).encode(prefix), POISON]]))
    passes = finish(service)
    own = [
        n for inputs in passes for request_id, _, n in inputs if request_id == running.request_id
    ]
    assert set(own) == {1}
    assert bad.jobs[0].error.code == 500
    assert running.jobs[0].answers[0].text == oracle(tiny()).text("running")
    assert answers(service, ask(prefix, details=True))[0]["details"]["cached_tokens"] == 32


def test_a_pass_with_drafts_that_raises_ends_speculation_for_its_own_inputs_only(tiny, monkeypatch):
    faults = [ValueError]

    def raise_once_on_drafts(rows):
        if len(rows) > 1 and faults:
            raise faults.pop()

    monkeypatch.setattr(CostModel, "overhead_tokens", 100)
    service = load_service(tiny())
    sabotage(service, raise_once_on_drafts)
    num_passes = []
    for _ in range(2):
        request = submit(service, ask("a", max_new_tokens=60, logit_bias={70: 100}))
        num_passes.append(len(finish(service)))
        assert len(request.jobs[0].answers[0].tokens) == 60
    assert num_passes[0] > 60 > 3 * num_passes[1]


def test_lowered_limits_grow_back(tiny, monkeypatch):
    faults = [MemoryError] * 3

    def overflow_at_first(rows):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(backoff, "_FIRST_WAIT_PASSES", 20)
    service = load_service(tiny(), max_batch_inputs=8, max_batch_tokens=16)
    sabotage(service, overflow_at_first)
    submit(service, ask(["ab"] * 8, max_new_tokens=100, ignore_eos=True))
    for _ in range(5):
        service.step()
    assert (service.engine.max_rows, service.engine.max_tokens) < (8, 16)
    finish(service)
    assert (service.engine.max_rows, service.engine.max_tokens) == (8, 16)


def test_a_stream_that_fails_midway_ends_with_an_error_and_the_next_is_served(tiny):
    passes = iter(range(999))

    def fail_third(rows):
        if next(passes) == 2:
            raise RuntimeError

    service = load_service(tiny())
    sabotage(service, fail_third)
    request = submit(service, ask("a", stream=True))
    service.step()
    head = request.reply(request.jobs)
    finish(service)
    tail = request.reply(request.jobs)
    assert (head.status, tail.last) == (200, True)
    assert [line.get("code") for line in events(head.body + tail.body)] == [None, None, 500]
    assert answers(service, ask("next")) == alone(tiny, ["next"])
    assert replies(service, ask("a", stream=True, repetition_penalty=0))[0].status == 400


def test_an_interrupt_leaves_the_model_usable(tiny):
    interrupts = [KeyboardInterrupt]

    def interrupt(rows):
        if interrupts:
            raise interrupts.pop()

    service = load_service(tiny())
    sabotage(service, interrupt)
    prompt = "long enough to fill a block or two of the cache"
    with pytest.raises(KeyboardInterrupt):
        carpool.Model(service).generate(prompt)
    assert answers(service, ask(prompt)) == alone(tiny, [prompt])
