"""One-pass models over HTTP."""

import json
import subprocess

import openai
import pytest

from support.in_process import ask, shared_model
from support.names import MINI, RESNET, words
from support.samples import b64, close_to, file_of, picture
from support.servers import CARPOOL, HOSTS, serving


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.slow("djl-rolling", "djl-dynamic")
def test_embeddings_for_every_client(host):
    texts = ["hi", words(100)]
    expected = close_to(shared_model(MINI).predict(texts))
    with serving(host, MINI) as server:
        one, broken, bad, both = server.together(ask("hi"), b"{", ask([1, None]), texts)
        assert (one.json(), both.json()) == (expected[0], expected)
        assert broken.json()["code"] == bad.json()["code"] == 400
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        reply = client.embeddings.create(model="any", input=texts)
        assert ([entry.embedding for entry in reply.data], reply.usage.prompt_tokens) == (
            expected,
            105,
        )
        enveloped = server.post({"instances": [b64(b"hi")]}, path="/predictions/any")
        assert enveloped.json() == {"predictions": expected[:1]}
        assert server.metric("carpool_pass_seconds_per_token") > 0
        if host == "embedded":
            command = [*CARPOOL, "bench", "--classify", "--url", server.url, "--runs=1", "--json"]
            assert "64 clients" in json.loads(subprocess.check_output(command))["workloads"]


def test_three_requests_of_two_images_are_one_pass_through_djl():
    files = [file_of(picture(n)) for n in range(6)]
    expected = close_to(shared_model(RESNET).predict(files))
    with serving("djl-dynamic", RESNET) as server:
        got = server.together(*({"instances": list(map(b64, files[n : n + 2]))} for n in (0, 2, 4)))
        assert [result for reply in got for result in reply.json()["predictions"]] == expected
        assert [len(step["inputs"]) for step in server.get("/timeline").json()] == [6]
        raw = server.runtime().invoke_endpoint(
            EndpointName="a", ContentType="image/png", Body=files[0]
        )
        assert json.load(raw["Body"]) == expected[0]
