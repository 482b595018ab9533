"""The API key, other sites' pages, and what a request may not do."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import boto3
import openai
import psutil
import pytest
import requests
from botocore.exceptions import ClientError
from playwright.sync_api import expect

from carpool.errors import CarpoolError
from carpool_deploy import Client
from carpool_deploy.server import lifecycle as host_server
from support.browser import browser_page
from support.in_process import ask
from support.names import ROOT, SMOL, S
from support.oracle import oracle
from support.servers import serving

KEY = "a-key_for.tests"
SHORT = ask(S, max_new_tokens=2)


@pytest.fixture(scope="module")
def keyed(tiny):
    with serving("embedded", tiny(), env={"CARPOOL_API_KEY": KEY}) as running:
        yield running


@pytest.mark.parametrize("header", [None, "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", "é"])
def test_without_the_key_only_the_health_check_and_static_pages_answer(keyed, header):
    def status(method, path):
        headers = {"Authorization": header}
        return requests.request(method, keyed.url + path, headers=headers, timeout=30).status_code

    for path in ("/", "/invocations", "/v1/completions", "/endpoints/a/async-invocations"):
        assert status("POST", path) == 401
    for path in ("/metrics", "/timeline", "/v1/models", "/carpool-local/outputs/a"):
        assert status("GET", path) == 401
    assert [status("GET", path) for path in ("/ping", "/", "/openapi.json")] == [200] * 3


def test_each_client_can_present_the_key(keyed, tiny):
    def through_boto3(key):
        credentials = {"aws_access_key_id": key, "aws_secret_access_key": "any"}
        runtime = boto3.client("sagemaker-runtime", endpoint_url=keyed.url, **credentials)
        return json.load(runtime.invoke_endpoint(EndpointName="a", Body='["a"]')["Body"])[0]

    alone, client = {"generated_text": oracle(tiny()).text("a")}, Client(keyed.url, api_key=KEY)
    assert through_boto3(KEY) == client.predict("a") == client.submit("a").result() == alone
    assert openai.OpenAI(base_url=f"{keyed.url}/v1", api_key=KEY).models.list().data
    with pytest.raises(ClientError, match="401"):
        through_boto3("wrong")
    with pytest.raises(CarpoolError, match="API key is missing"):
        Client(keyed.url).predict("a")
    assert KEY not in keyed.log


def test_the_playground_asks_for_the_key(keyed):
    with browser_page() as page:
        page.goto(keyed.url)
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answers li").first).to_contain_text("in a batch of", timeout=30_000)


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("192.0.2.1", None, True), ("192.0.2.1", KEY, False), ("::1", None, False)],
)
def test_listening_beyond_loopback_without_a_key_is_warned_of(caplog, address, key, warns):
    host_server.warn_if_open(address, key)
    assert ("CARPOOL_API_KEY" in caplog.text) == warns


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


@pytest.mark.only_on("embedded")
def test_a_page_from_another_origin_can_neither_call_nor_read(server):
    # A browser sends a text/plain POST without asking first, and only hides the reply.
    script = """async (url) => {
      await fetch(`${url}/invocations`, {method: "POST", body: "Hi", mode: "no-cors"});
      return fetch(`${url}/timeline`).then((reply) => reply.text(), () => "blocked");
    }"""
    step = server.last_step()
    with HTTPServer(("127.0.0.1", 0), BlankPage) as other, browser_page() as page:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        assert page.evaluate(script, server.url) == "blocked"
        other.shutdown()
    assert server.last_step() == step


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example:8080", "Origin": "http://rebound.example:8080"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:8080"}, 200),
    ],
)
def test_an_older_browser_and_a_rebound_name(server, headers, status):
    assert server.post(SHORT, headers=headers).status_code == status
    assert requests.get(f"{server.url}/timeline", headers=headers, timeout=30).status_code == status


@pytest.mark.only_on("djl-rolling", "djl-dynamic")
def test_djls_own_port_is_no_way_round(server):
    links = [link for child in server.descendants() for link in child.net_connections()]
    (port,) = {link.laddr.port for link in links if link.status == psutil.CONN_LISTEN}
    reply = requests.post(f"http://127.0.0.1:{port}/invocations", json=SHORT, timeout=60)
    assert reply.status_code == 403


def test_a_request_cannot_change_settings_load_code_or_name_a_file(server):
    named = {"$ref": (ROOT / "pyproject.toml").as_uri()}
    for parameters in (
        {"model_id": "other/model"},
        {"trust_remote_code": True},
        {"custom_generate": "other/code"},
        {"adapter_id": "other/adapter"},
        {"grammar": {"type": "json", "value": named}},
    ):
        assert server.post(ask(S, **parameters)).status_code == 400
    chat = {"messages": [{"role": "user", "content": "a"}], "chat_template": "{{ 1 }}"}
    assert server.post(chat).status_code == 400
    attributes = {"X-Amzn-SageMaker-Custom-Attributes": "reply_format=tgi;handler=x;batch_size=2"}
    reply = server.post(SHORT, headers=attributes | {"reply_format": "tgi"})
    assert reply.json() == {"generated_text": oracle(SMOL).text(S, max_new_tokens=2)}


def test_errors_show_no_path_traceback_or_neighbours_text(server):
    bad = [b"\xff", b"[" * 9999, ask(""), ask([[10**9]]), {"messages": [{}]}]
    bad += [ask("a", grammar={"type": kind, "value": "(["}) for kind in ("regex", "json")]
    _, *refused = server.together(ask("a private prompt", max_new_tokens=2), *bad)
    for reply in refused:
        assert '"error"' in reply.text
        assert not re.search(r"private|Traceback|\.py|\.rs|/\w+/\w+/", reply.text)
