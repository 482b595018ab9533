"""Slow work on one request goes on beside the passes of the others."""

import json
import threading
import tracemalloc

import pytest

from carpool.generation import grammars, prompts
from carpool.protocol import request as request_module
from carpool.protocol.wire import JSON_LINES, RawRequest
from support.in_process import (
    answers,
    ask,
    assert_no_leak,
    events,
    finish,
    load_service,
    replies,
    shared_service,
    submit,
)
from support.oracle import oracle


def receive(service, body, content_type=None):
    """Hands a request over as the embedded host does, without waiting for its intake."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    reservation = service.admission.reserve()
    request = service.receive(RawRequest(data, content_type), reservation)
    service.admission.release(reservation)
    return request


def step_until(service, condition):
    assert any(service.step() is not None and condition() for _ in range(5000))


def whole_reply(service, request):
    parts = []
    step_until(service, lambda: parts.append(request.reply(request.jobs)) or parts[-1].last)
    return "".join(part.body for part in parts)


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize(("owner", "name"), [(request_module, "decode_body"), (prompts, "encode")])
def test_others_are_answered_while_one_request_is_stuck(tiny, monkeypatch, release, owner, name):
    real = getattr(owner, name)

    def stuck_on_slow(given, *arguments):
        if "slow" in repr(given):
            release.wait()
        return real(given, *arguments)

    monkeypatch.setattr(owner, name, stuck_on_slow)
    service = shared_service(tiny())
    slow, quick = receive(service, ask("slow")), receive(service, ask("quick"))
    assert json.loads(whole_reply(service, quick))["generated_text"] == oracle(tiny()).text("quick")
    assert not slow.reply(slow.jobs).last
    release.set()
    assert json.loads(whole_reply(service, slow))["generated_text"] == oracle(tiny()).text("slow")


def test_a_long_list_takes_turns_with_a_newcomer_and_stops_when_its_caller_leaves(
    tiny, monkeypatch
):
    real, seen, pause = prompts.encode, [], threading.Event()

    def encode(prompt, *arguments):
        seen.append(prompt)
        pause.wait(0.005)
        return real(prompt, *arguments)

    monkeypatch.setattr(prompts, "encode", encode)
    service = shared_service(tiny())
    long = receive(service, ask(["long"] * 4000))
    step_until(service, lambda: seen)
    whole_reply(service, receive(service, ask("new", max_new_tokens=1)))
    service.drop(long)
    finish(service)
    assert "new" in seen
    assert len(seen) < 1000
    assert_no_leak(service)


HOOKS = """
import sqlite3, threading

database = sqlite3.connect(":memory:")  # It refuses every thread but this one.
gate = threading.Event()

def preprocess(body):
    database.execute("select 1")
    if body.pop("waits", False):
        gate.wait()
    return body

def postprocess(reply, body):
    database.execute("select 1")
    return reply["generated_text"]
"""


def test_hooks_keep_to_one_thread_and_a_hung_one_is_a_fault_that_stops_no_pass(tiny, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "hooks.py").write_text(HOOKS)
    service = load_service(tiny(), tmp_path, predict_timeout=1)
    assert answers(service, ask("a"), ask("b")) == [oracle(tiny()).text(text) for text in "ab"]
    running = submit(service, ask("c"))
    hung = receive(service, ask("d") | {"waits": True})
    step_until(service, lambda: running.jobs[0].done and service.fault)
    assert "a hook has run for over 1 s" in service.fault.reason
    service.hooks._hooks.preprocess.__globals__["gate"].set()
    assert json.loads(whole_reply(service, hung)) == oracle(tiny()).text("d")


@pytest.mark.parametrize("per_input", [False, True])
def test_a_grammar_that_inputs_share_is_compiled_once(tiny, monkeypatch, per_input):
    compiled, real = [], grammars._source
    monkeypatch.setattr(grammars, "_source", lambda given: compiled.append(given) or real(given))
    choices = [f"choice {n} of {per_input}" for n in range(2500)]
    parameters = {"grammar": {"type": "choice", "value": choices}, "do_sample": True}
    body = {"inputs": ["a"] * 40, "parameters": [parameters] * 40 if per_input else parameters}
    (results,) = answers(shared_service(tiny()), body)
    assert {result["generated_text"] for result in results} <= set(choices)
    assert len(compiled) == 1


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (lambda many: ask("a", stop=many), "stop"),
        (lambda many: ask("a", stop_token_ids=list(map(str, many))), "stop_token_ids"),
        (lambda many: ask("a", logit_bias=dict.fromkeys(many, "")), "logit_bias"),
        (lambda many: {"messages": many}, "messages"),
        (lambda many: {"messages": [{"role": "user", "tool_calls": many}]}, "tool_calls"),
        (lambda many: {"prompt": "a", "stream_options": dict.fromkeys(many, 1)}, "stream_options"),
    ],
)
def test_a_huge_list_of_wrong_items_is_refused_with_no_error_made_for_each(tiny, body, name):
    raw = RawRequest(json.dumps(body(list(range(100_000)))).encode())
    service = shared_service(tiny())
    tracemalloc.start()
    (reply,) = replies(service, raw)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (reply.status, name in reply.body) == (400, True)
    assert peak < 20 * len(raw.body)


@pytest.mark.parametrize(
    ("settings", "record"),
    [
        ({"max_queued_inputs": 96}, ask("a", n=10, do_sample=True, max_new_tokens=2)),
        ({"max_queued_tokens": 400}, ask("a" * 60, max_new_tokens=2)),
    ],
)
def test_a_data_set_keeps_to_its_share_of_rows_and_tokens(tiny, settings, record):
    service = load_service(tiny(), max_batch_inputs=4, **settings)
    data_set = receive(service, (json.dumps(record) + "\n").encode() * 30, JSON_LINES)
    parts = []
    while service.busy:
        service.step()
        assert service.admission.has_room(service.admission.max_rows * 3 // 4, 300)
        parts.append(data_set.reply([]).body)
    lines = events("".join(parts))
    assert len(lines) == 30
    assert not any("error" in line for line in lines)


def test_a_data_set_waits_for_room_and_its_records_get_no_429(tiny):
    service = load_service(tiny(), max_batch_inputs=2, max_queued_inputs=10)
    record = json.dumps(ask(["a"] * 9, max_new_tokens=1))
    data_set = receive(service, f"{record}\n{record}".encode(), JSON_LINES)
    submit(service, ask(["b"] * 3, max_new_tokens=20))
    assert [len(line) for line in events(whole_reply(service, data_set))] == [9, 9]


def test_a_header_that_names_an_adapter_which_is_not_loaded_is_refused(tiny):
    body = json.dumps(ask("a")).encode()
    (reply,) = replies(shared_service(tiny()), RawRequest(body, adapter="support-bot"))
    assert (reply.status, 'no adapter named \\"support-bot' in reply.body) == (400, True)
