"""Admission, deadlines, hooks, stream shapes and the monitor."""

import json
import logging

import pytest

from carpool.errors import SetupError
from carpool.service import metrics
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
from support.oracle import oracle, token_ids


@pytest.mark.parametrize(
    ("settings", "fits", "setting"),
    [
        ({"max_batch_inputs": 2, "max_queued_inputs": 2}, ["ab"] * 3, "max_queued_inputs"),
        ({"max_queued_tokens": 8}, ["ab"] * 3, "max_queued_tokens"),
        ({"max_requests": 1}, ["ab"], "max_requests"),
    ],
)
def test_past_a_bound_a_request_gets_429_and_later_is_served(tiny, settings, fits, setting):
    service = load_service(tiny(), **settings)
    first, second = replies(service, ask(fits), ask(fits))
    assert (first.status, second.status, second.headers["Retry-After"]) == (200, 429, "1")
    assert setting in second.body
    assert replies(service, ask(fits))[0].body == first.body


@pytest.mark.parametrize("body", [ask(["a"] * 5), ask("a", n=5, do_sample=True), ask("a" * 9)])
def test_a_request_that_could_never_be_let_in_gets_413(tiny, body):
    service = shared_service(tiny(), max_batch_inputs=2, max_queued_inputs=2, max_queued_tokens=8)
    assert replies(service, body)[0].status == 413


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"stop": ["\0" * 99]}])
@pytest.mark.parametrize("steps", [0, 5])
def test_a_deadline_ends_a_request_with_what_it_has(tiny, monkeypatch, options, steps):
    service = shared_service(tiny())
    request = submit(service, ask("a", True, deadline_ms=60_000, details=True, **options))
    for _ in range(steps):
        service.step()
    monkeypatch.setattr("time.monotonic", lambda: request.jobs[0].arrived + 61)
    service.step()
    lines = events(request.reply(request.jobs).body)
    beams = options.get("num_beams", 1)
    expected = oracle(tiny()).text("a", max_new_tokens=steps, num_beams=beams) if steps else ""
    assert (
        "".join(line["token"]["text"] for line in lines) == lines[-1]["generated_text"] == expected
    )
    assert lines[-1]["deadline_exceeded"] is True
    assert lines[-1]["details"]["generated_tokens"] == steps
    assert_no_leak(service)


def test_a_stream_of_a_list_has_indexes_errors_and_every_return(tiny):
    options = {"seed": 1, "do_sample": True, "n": 2, "return_full_text": True, "max_new_tokens": 5}
    service = shared_service(tiny())
    streamed, whole = replies(
        service, ask(["a", "", "b"], True, **options), ask(["a", "", "b"], **options)
    )
    lines, results = events(streamed.body), json.loads(whole.body)
    assert {"index": 1, **results[1]} in lines
    for index in (0, 2):
        for number in (0, 1):
            own = [
                line for line in lines if (line["index"], line.get("sequence")) == (index, number)
            ]
            joined = "".join(line["token"]["text"] for line in own)
            assert joined == own[-1]["generated_text"] == results[index][number]["generated_text"]


def test_cancelling_frees_every_row(tiny):
    service = shared_service(tiny())
    gone = submit(service, ask(["a", "b"], num_beams=3))
    service.step()
    for job in gone.jobs:
        service.cancel(job)
    assert_no_leak(service)
    assert token_ids(answers(service, ask("c", details=True))[0]) == oracle(tiny()).ids("c")


def bundle_with_hooks(folder, source):
    (folder / "model").mkdir()
    (folder / "model" / "hooks.py").write_text(source)
    return folder


HOOKS = """
import carpool

def preprocess(body):
    if "question" not in body:
        raise carpool.BadRequest("send a question")
    return {"inputs": body["question"].lower(), "stream": body.get("stream", False)}

def postprocess(reply, body):
    return {"id": body["id"], "answer": reply["generated_text"]}
"""


def test_hooks_reshape_requests_and_one_that_raises_fails_only_its_own(tiny, tmp_path):
    service = load_service(tiny(), bundle_with_hooks(tmp_path, HOOKS))
    good = {"question": "WHY", "id": 7}
    assert answers(
        service, {}, {"question": 1}, {"question": "a"}, good, good | {"stream": True}
    ) == [
        {"error": "send a question", "code": 400},
        {"error": "the preprocess hook raised AttributeError", "code": 500},
        {"error": "the postprocess hook raised KeyError", "code": 500},
        {"id": 7, "answer": oracle(tiny()).text("why")},
        {"error": "stream is not available: postprocess needs the whole reply", "code": 400},
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def (", "failed to load"),
        ("def pre_process(body): ...", "defines neither"),
        ("def postprocess(reply): ...", r"must be defined as postprocess\(reply, body\)"),
    ],
)
def test_broken_hooks_stop_the_load(tiny, tmp_path, source, message):
    with pytest.raises(SetupError, match=message):
        load_service(tiny(), bundle_with_hooks(tmp_path, source))


def test_a_period_in_which_an_input_ended_without_a_pass_is_summed_up(tiny, monkeypatch, caplog):
    service = load_service(tiny())
    caplog.set_level(logging.INFO, "carpool")
    monkeypatch.setattr(metrics, "SUMMARY_SECONDS", 0)
    (job,) = submit(service, ask("a", max_new_tokens=99, ignore_eos=True, deadline_ms=1e6)).jobs
    for _ in range(4):
        service.step()
    service._deadlines[job] = 0
    service.step()
    assert caplog.messages[-1].startswith("1 inputs answered")


def test_the_log_sums_up_activity_without_prompts(tiny, monkeypatch, caplog):
    service = load_service(tiny())
    caplog.set_level(logging.DEBUG, "carpool")
    submit(service, ask(["my secret", "your secret"], max_new_tokens=3, ignore_eos=True))
    finish(service)
    monkeypatch.setattr(metrics, "SUMMARY_SECONDS", 0)
    service.step()
    service.step()
    (line,) = caplog.messages
    assert line.startswith("2 inputs answered with 6 tokens; per pass 2.0 inputs")
    assert "secret" not in line + service.metrics.prometheus_text().decode()
