import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool_deploy.server.sagemaker import payload_event
from support.in_process import ask, events
from support.names import SMOL, S, words
from support.oracle import oracle
from support.servers import wait_until

PROMPTS = [S, "日本語日本語日本語"]
STREAMED = ask(PROMPTS, stream=True, max_new_tokens=10)


def assert_joins_to_the_plain_replies(text):
    lines = events(text)
    for index, prompt in enumerate(PROMPTS):
        own = [line for line in lines if line["index"] == index]
        joined = "".join(line["token"]["text"] for line in own)
        assert joined == own[-1]["generated_text"] == oracle(SMOL).text(prompt, max_new_tokens=10)


@pytest.mark.parametrize(
    ("accept", "content_type", "start"),
    [
        ("*/*", "application/jsonlines", b"{"),
        ("text/event-stream", "text/event-stream", b"data: {"),
    ],
)
def test_a_streamed_list(server, accept, content_type, start):
    reply = server.post(STREAMED, headers={"Accept": accept})
    assert reply.headers["Content-Type"] == content_type
    assert reply.content.startswith(start)
    assert_joins_to_the_plain_replies(reply.content.decode())


def test_the_stream_flag_stays_with_its_request(server):
    streamed, whole = server.together(STREAMED, ask(S, max_new_tokens=10) | {"stream": False})
    assert_joins_to_the_plain_replies(streamed.content.decode())
    assert whole.json() == {"generated_text": oracle(SMOL).text(S, max_new_tokens=10)}


def test_a_refused_stream_gets_its_status(server):
    assert server.post(ask(words(9000), stream=True)).status_code == 400


def test_boto3_response_stream(server):
    runtime = server.runtime()
    call = runtime.invoke_endpoint_with_response_stream
    reply = call(EndpointName="any", ContentType="application/json", Body=json.dumps(STREAMED))
    parts = [event["PayloadPart"]["Bytes"] for event in reply["Body"]]
    assert reply["ContentType"] == "application/jsonlines"
    assert_joins_to_the_plain_replies(b"".join(parts).decode())
    with pytest.raises(runtime.exceptions.ModelError, match="the prompt is empty"):
        call(EndpointName="any", Body=json.dumps(ask("", stream=True)))


def test_an_event_is_framed_as_aws_does():
    event = payload_event(b"hi").hex()
    assert (len(event), event[:24], event[-12:]) == (
        214,
        "0000006b0000005999777065",
        "6869f0e10a16",
    )


@pytest.mark.only_on("embedded", "djl-rolling")
def test_tokens_arrive_while_the_answer_is_being_written(server):
    answered = server.metric("carpool_inputs_total")
    body = ask(S, stream=True, max_new_tokens=60, ignore_eos=True)
    lines = server.post(body, stream=True).iter_lines(chunk_size=None)
    next(lines)
    assert server.metric("carpool_inputs_total") == answered
    assert len(list(lines)) == 59


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.only_on("embedded", "djl-rolling")
def test_a_short_request_overtakes_a_long_one(server, beams, on_vllm):
    # The deadline only spares the test the rest of the 512 tokens.
    long = ask(S, max_new_tokens=512, ignore_eos=True, num_beams=beams, deadline_ms=4000)
    if on_vllm and beams > 1:
        assert "the vllm back end cannot honour num_beams" in server.post(long).json()["error"]
        return
    step = server.last_step()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.post, long)
        wait_until(lambda: server.last_step() > step)
        quick = server.post(ask("Hi", max_new_tokens=3, details=True)).json()
        assert not slow.done()
    assert quick["generated_text"] == oracle(SMOL).text("Hi", max_new_tokens=3)
    assert quick["details"]["peak_batch_size"] == 2
    assert slow.result().json()["generated_text"].startswith(" Paris")


@pytest.mark.only_on("embedded", "djl-rolling")
def test_64_streams_finish_while_ping_answers(server):
    prompts = [f"{n % 4} plus one is" for n in range(64)]
    bodies = [ask(prompt, stream=True, max_new_tokens=16) for prompt in prompts]
    pings = []
    with ThreadPoolExecutor(1) as pool:
        streams = pool.submit(server.together, *bodies)
        while not streams.done():
            pings.append(server.get("/ping"))
            time.sleep(0.1)
    # Two seconds is SageMaker's limit for a health check, not a speed target.
    assert {(ping.status_code, ping.elapsed.total_seconds() < 2) for ping in pings} == {(200, True)}
    for prompt, reply in zip(prompts, streams.result(), strict=True):
        joined = "".join(line["token"]["text"] for line in events(reply.content.decode()))
        assert joined == oracle(SMOL).text(prompt, max_new_tokens=16)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.only_on("embedded")
def test_a_caller_who_leaves_frees_its_rows(server, stream):
    before = server.last_step()
    with server.connect_and_send(ask([S, "Hi"], stream, max_new_tokens=2000, ignore_eos=True)):
        wait_until(lambda: server.last_step() > before)
    left_at = server.last_step()
    wait_until(lambda: server.metric("carpool_kv_used_ratio") == 0, seconds=10)
    assert server.last_step() <= left_at + 1
    after = server.post(ask(S, max_new_tokens=6, details=True)).json()
    assert after["generated_text"] == oracle(SMOL).text(S, max_new_tokens=6)
    assert after["details"]["peak_batch_size"] == 1
