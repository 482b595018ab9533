"""The core of the HTTP suite below float32, where the oracle is Carpool alone, bit for bit.

`dtype=auto` is float32 on a CPU without VNNI, so int8 is here too.
"""

import json
from types import SimpleNamespace

import openai
import pytest

from support.in_process import answers, ask, events, load_service, shared_service
from support.servers import serving

PRECISIONS = {"default": {"dtype": "auto"}, "int8": {"dtype": "auto", "quantize": "int8"}}
PROMPTS = ["a", "Once upon a time", "word " * 20]
COMMON = {"max_new_tokens": 12, "details": True}
OPTIONS = [
    {},
    {"repetition_penalty": 1.3},
    {"temperature": 1.2, "seed": 7},
    {"num_beams": 3},
    {"grammar": {"type": "regex", "value": "[a-z]{8}"}},
]


@pytest.fixture(
    scope="module",
    params=[
        "embedded default",
        "djl-rolling int8",
        pytest.param("embedded int8", marks=pytest.mark.slow),
        pytest.param("djl-rolling default", marks=pytest.mark.slow),
        pytest.param("djl-dynamic default", marks=pytest.mark.slow),
        pytest.param("djl-dynamic int8", marks=pytest.mark.slow),
    ],
)
def pair(request, tiny):
    """A server, and a service of the same precision that only ever has one input."""
    host, precision = request.param.split()
    settings = PRECISIONS[precision]
    service = load_service(tiny(), prefix_caching=False, speculation=False, **settings)
    if precision == "int8":
        probe = ask(PROMPTS[1], **COMMON)
        in_float32 = answers(shared_service(tiny()), probe)[0]
        assert exactly(answers(service, probe)[0]) != exactly(in_float32)
    with serving(host, tiny(), **settings) as server:
        yield SimpleNamespace(server=server, alone=lambda body: answers(service, body)[0])


def exactly(result):
    """The text, with the id and the log-probability of each token."""
    return result["generated_text"], result["details"]["tokens"]


def test_lists_from_several_clients_ride_together_beside_bad_requests(pair):
    bodies = [ask(PROMPTS, **COMMON, **options) for options in OPTIONS]
    *replies, broken, empty = pair.server.together(*bodies, b'{"inputs": ', ask(""))
    assert broken.json()["code"] == empty.json()["code"] == 400
    for reply, options in zip(replies, OPTIONS, strict=True):
        for result, prompt in zip(reply.json(), PROMPTS, strict=True):
            assert exactly(result) == exactly(pair.alone(ask(prompt, **COMMON, **options)))
            assert result["details"]["peak_batch_size"] > 1


def test_a_stream_has_the_tokens_of_the_whole_reply(pair):
    lines = events(pair.server.post(ask(PROMPTS, stream=True, **COMMON)).content.decode())
    for index, prompt in enumerate(PROMPTS):
        tokens = [line["token"] for line in lines if line["index"] == index]
        assert tokens == pair.alone(ask(prompt, **COMMON))["details"]["tokens"]


def test_a_data_set_through_boto3(pair):
    records = [ask(prompt, **COMMON) for prompt in PROMPTS]
    reply = pair.server.runtime().invoke_endpoint(
        EndpointName="any",
        ContentType="application/jsonlines",
        Body="\n".join(map(json.dumps, records)),
    )
    results = events(reply["Body"].read().decode())
    assert list(map(exactly, results)) == [exactly(pair.alone(record)) for record in records]


def test_a_chat_through_openais_client(pair):
    client = openai.OpenAI(base_url=f"{pair.server.url}/v1", api_key="none", max_retries=0)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "logprobs": True}
    (choice,) = client.chat.completions.create(model="any", **body).choices
    (alone,) = pair.alone(body)["choices"]
    assert choice.message.content == alone["message"]["content"]
    assert choice.logprobs.to_dict() == alone["logprobs"]
