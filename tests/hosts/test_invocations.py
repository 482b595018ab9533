"""The main job over HTTP and boto3, on every host."""

import json

import pytest

from support.in_process import ask
from support.names import SMOL, S, words
from support.oracle import oracle

CLIENTS = [
    ([S, "Water boils at", "1, 2, 3,"], {"max_new_tokens": 12}),
    (["Once upon a time", "Hi", words(30)], {"max_new_tokens": 16, "repetition_penalty": 1.3}),
    (["def add(a, b):", "My name is", "Roses are"], {"max_length": 20, "no_repeat_ngram_size": 2}),
]
CLIENTS_ON_VLLM = [*CLIENTS[:2], (CLIENTS[2][0], {"max_length": 20, "min_length": 20})]
SHORT = ask(S, max_new_tokens=6)


def short_answer():
    return {"generated_text": oracle(SMOL).text(S, max_new_tokens=6)}


def test_three_clients_with_three_prompts_each_ride_together(server, on_vllm):
    clients = CLIENTS_ON_VLLM if on_vllm else CLIENTS
    bodies = [ask(prompts, details=True, **options) for prompts, options in clients]
    malformed, *replies = server.together(b'{"inputs": [', *bodies)
    assert malformed.json()["code"] == 400
    for reply, (prompts, options) in zip(replies, clients, strict=True):
        assert (reply.status_code, reply.headers["Content-Type"]) == (200, "application/json")
        results = reply.json()
        alone = [oracle(SMOL).text(prompt, **options) for prompt in prompts]
        assert [result["generated_text"] for result in results] == alone
        assert [result["details"]["peak_batch_size"] for result in results] == [9, 9, 9]


def test_bad_requests_change_no_neighbours_answer(server):
    bad = [b'{"inputs": ', ask(""), ask(words(9000)), ask([1, None]), ask(S, top_q=1)]
    first, *refused, mixed, last = server.together(SHORT, *bad, ["", S], SHORT)
    assert first.json() == last.json() == short_answer()
    assert [reply.json()["code"] for reply in refused] == [400] * 5
    assert {reply.status_code for reply in refused} == {200 if server.shares_status else 400}
    assert "limit of 8192 tokens" in refused[2].json()["error"]
    assert [list(result) for result in mixed.json()] == [["error", "code"], ["generated_text"]]


def test_each_request_is_parsed_by_its_own_type(server):
    with_charset, plain, legacy = server.together(
        (SHORT, "application/json; charset=utf-8"),
        (b"hello", "text/plain"),
        {"text": S, "text_length": 12, "min_length": 12},
    )
    assert with_charset.json() == short_answer()
    assert plain.json() == {"generated_text": oracle(SMOL).text("hello")}
    assert legacy.json()[0]["generated_text"].startswith(S)


@pytest.mark.parametrize(
    ("body", "content_type", "status"),
    [
        (b"", "application/json", 400),
        (b"inputs=hi", "application/x-www-form-urlencoded", 415),
        (b"x" * (2**20 + 1), "text/plain", 413),
    ],
    ids=["empty", "form", "huge"],
)
def test_a_lone_request_gets_its_own_status(server, body, content_type, status):
    reply = server.post(body, content_type)
    assert reply.status_code == reply.json()["code"] == status


def test_an_adapter_that_is_not_loaded_is_refused_by_name(server):
    headers = {"X-Amzn-SageMaker-Adapter-Identifier": "support-bot"}
    long_data_set = b'"a"' + b" " * 70_000  # The embedded host reads it as it arrives.
    for reply in (
        server.post(SHORT, headers=headers),
        server.post(long_data_set, "application/jsonlines", headers=headers),
        server.post({"prompt": S}, path="/v1/completions", headers=headers),
    ):
        assert (reply.status_code, "support-bot" in reply.text) == (400, True)
    through_sagemaker = server.post(SHORT, path="/endpoints/any/invocations", headers=headers)
    assert through_sagemaker.json()["OriginalStatusCode"] == 400


def test_a_seed_repeats_in_company(server):
    seeded = ask(S, max_new_tokens=8, temperature=1.2, seed=42)
    crowded = server.together(seeded, ask([S, S], max_new_tokens=8, do_sample=True))
    assert crowded[0].json() == server.post(seeded).json()


def test_boto3_invoke_endpoint(server):
    runtime = server.runtime()
    reply = runtime.invoke_endpoint(EndpointName="any", Body=json.dumps(SHORT))
    assert (json.load(reply["Body"]), reply["ContentType"]) == (short_answer(), "application/json")
    with pytest.raises(runtime.exceptions.ModelError) as caught:
        runtime.invoke_endpoint(EndpointName="any", Body=json.dumps(ask("")))
    assert caught.value.response["OriginalStatusCode"] == 400
    assert json.loads(caught.value.response["OriginalMessage"])["error"] == "the prompt is empty"


def test_ping_and_no_management_routes(server):
    assert server.get("/ping").status_code == server.post(b"", path="/ping").status_code == 200
    for path in ("/models", "/workflows", "/server/logging", "/endpoints/x/../../models"):
        assert server.get(path).status_code == server.post({}, path=path).status_code == 404


def test_metrics_and_the_timeline_show_the_batch(server, on_vllm):
    names = ["inputs_total", "generated_tokens_total", "errors_total", "prefix_hit_tokens_total"]
    names += ["batch_inputs_sum", "batch_inputs_count", "time_to_first_token_seconds_count"]
    names += ["time_per_token_seconds_count"]
    before, step = [server.metric(f"carpool_{name}") for name in names], server.last_step()
    prompt = "Metrics " * 17
    server.post(ask([prompt, prompt, ""], max_new_tokens=3, ignore_eos=True))
    after = [server.metric(f"carpool_{name}") for name in names]
    steps = server.get(f"/timeline?after={step}").json()
    passes = [sorted(index for _, index, _ in step["inputs"]) for step in steps]
    # vLLM starts a pass as soon as it has one row, so the second may run a pass behind.
    assert passes == [[0, 1]] * 3 or (on_vllm and [0, 1] in passes)
    counted = [2, 6, 1, 32, sum(map(len, passes)), len(passes), 2, 2]
    assert [b - a for a, b in zip(before, after, strict=True)] == counted
    text = server.get("/metrics").text
    for gauge in ("queued_inputs", "queued_tokens", "kv_used_ratio", "preemptions_total"):
        assert f"carpool_{gauge} 0.0" in text
    assert "Metrics" not in server.log
