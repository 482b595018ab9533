"""Callers who stall, trickle or announce too much, a stuck pass and a full disk."""

import json
import re
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse, IncompleteRead

import pytest

from carpool.protocol.wire import JSON, JSON_LINES
from support.in_process import ask, events
from support.oracle import oracle
from support.servers import serving, wait_until

HOOKS = """
import pathlib, time

def preprocess(body):
    while body == ["stick"] and not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.05)
    return body
"""
# Each chunk of an OpenAI stream has the name, so a short answer overfills the sockets' buffers.
SETTINGS = {"client_timeout": 1, "predict_timeout": 2, "served_model_name": "m" * 8000}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "model").mkdir()
    (folder / "model" / "hooks.py").write_text(HOOKS)
    (folder / "serving.properties").write_text("option.max_requests=1")
    return folder


@pytest.fixture(scope="module")
def running(tiny, bundle):
    with serving("embedded", tiny(), bundle=bundle, **SETTINGS) as server:
        yield server


@pytest.fixture
def host(running, tiny):
    """It has one place, which each test must leave free and working."""
    yield running
    alone = {"generated_text": oracle(tiny()).text("a")}
    wait_until(lambda: running.post(ask("a")).json() == alone, seconds=10)
    assert running.metric("carpool_kv_used_ratio") == 0
    assert "Traceback" not in running.log


def begin(server, length, content_type=JSON):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.putrequest("POST", "/invocations")
    connection.putheader("Content-Type", content_type)
    connection.putheader("Content-Length", str(length))
    connection.endheaders()
    return closing(connection)


def test_a_body_that_is_too_big_is_refused_before_it_is_sent(host):
    with begin(host, 10**12) as connection:
        assert "max_body_mb" in json.load(connection.getresponse())["error"]


def test_an_upload_that_trickles_holds_no_place_and_gets_a_408(host):
    with begin(host, 1000) as connection:
        assert host.post(ask("a")).status_code == 200
        for _ in range(8):
            connection.send(b" ")
            time.sleep(0.2)
        reply = connection.getresponse()
        assert (reply.status, b"client_timeout" in reply.read()) == (408, True)


def test_a_data_set_that_stalls_keeps_its_answers_and_ends_with_an_error(host, tiny):
    with begin(host, 10**6, JSON_LINES) as connection:
        connection.send(b'"a"\n"half a li')
        answer, error = events(connection.getresponse().read().decode())
    assert answer == {"generated_text": oracle(tiny()).text("a")}
    assert (error["code"], error["line"]) == (408, 2)


def test_a_reader_that_stalls_is_cut_off(host):
    body = {"prompt": ["a"] * 16, "max_tokens": 200, "ignore_eos": True, "stream": True}
    with host.connect_and_send(body) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        wait_until(lambda: "stopped reading" in host.log, seconds=30)
        with pytest.raises(IncompleteRead):
            connection.getresponse().read()


def connect(server):
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
    link.settimeout(10)
    link.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    return link


def until_closed(link):
    return b"".join(iter(lambda: link.recv(2**20), b""))


def test_a_whole_reply_that_is_never_read_is_dropped(host):
    body = json.dumps(ask(["a"] * 16, max_new_tokens=200, top_n_tokens=20, ignore_eos=True))
    before = host.log.count("stopped reading")
    with connect(host) as link:
        link.sendall(f"POST / HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: host.log.count("stopped reading") > before, seconds=30)
        head, _, rest = until_closed(link).partition(b"\r\n\r\n")
    assert len(rest) < int(re.search(rb"(?i)content-length: (\d+)", head)[1])


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (b"", []),
        (b"GET /ping HTTP/1.1\r\nSlow: a", [b"408"]),
        (b"GET /ping HTTP/1.1\r\nLong: " + b"a" * 70_000, [b"413"]),
        (b"GET /ping HTTP/1.1\r\nLong: " + b"a" * 70_000 + b"\r\n\r\n", [b"413"]),
        (b"GET /ping HTTP/1.1\r\n\r\n", [b"200", b"408"]),
        (b"GET /ping HTTP/1.1\r\nContent-Length: 9999\r\n\r\n", [b"200"]),
    ],
    ids=[
        "silent",
        "slow headers",
        "long headers",
        "long headers that end",
        "slow second request",
        "unwanted body",
    ],
)
def test_a_connection_that_gets_nowhere_is_closed(host, sent, statuses):
    with connect(host) as link:
        link.sendall(sent)
        for letter in b"GET" if b"200" in statuses else b"":
            time.sleep(0.2)
            link.send(bytes([letter]))
        assert re.findall(rb"HTTP/1.1 (\d+)", until_closed(link)) == statuses


def test_long_headers_behind_an_open_request_do_not_cut_into_its_reply(host, tiny):
    first = b'POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\n["a"]'
    with connect(host) as link:
        link.sendall(first + b"GET /ping HTTP/1.1\r\nLong: " + b"a" * 135_000)
        reply = HTTPResponse(link)
        reply.begin()
        assert json.load(reply) == [{"generated_text": oracle(tiny()).text("a")}]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/embeddings"])
def test_an_openai_route_writes_every_refusal_in_openais_shape(host, path):
    for content_type, status in ((JSON, 400), ("text/html", 415)):
        reply = host.post(b"{", content_type, path)
        flat = host.post(b"{", content_type).json()
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (status, status)
        assert (error["message"], error["type"]) == (flat["error"], "invalid_request_error")


def test_a_connection_may_rest_between_requests(host):
    with connect(host) as link:
        for pause in (0, 1.5):
            time.sleep(pause)
            link.sendall(b"HEAD /ping HTTP/1.1\r\n\r\n")
            assert link.recv(999).startswith(b"HTTP/1.1 200")


def test_during_a_stuck_pass_refusals_still_leave_and_ping_says_so(host, bundle):
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(host.post, ["stick"])
        try:
            wait_until(lambda: "predict_timeout" in host.get("/ping").text, seconds=10)
            before, refused = host.metric("carpool_turned_away_total"), host.post(ask("a"))
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert host.metric("carpool_turned_away_total") == before + 1
        finally:
            (bundle / "model" / "go").touch()
    assert stuck.result().status_code == 200
    wait_until(lambda: host.get("/ping").ok, seconds=10)


def test_a_full_disk_ends_a_spooled_reply_with_an_error_and_spares_the_rest(host):
    limits = resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        *earlier, last = events(host.post((b"x" * 99 + b"\n") * 20_000, JSON_LINES).text)
        wait_until(lambda: host.post(ask("a")).ok, seconds=10)
    finally:
        resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, limits)
    assert [line["line"] for line in earlier] == list(range(1, len(earlier) + 1))
    assert last == {"error": "the server cannot keep the reply (File too large)", "code": 503}


def test_every_inference_route_is_refused_by_the_one_count(host, bundle):
    (bundle / "model" / "go").unlink(missing_ok=True)
    paths = ["/", "/predictions/m", "/v1/completions", "/v1/chat/completions", "/v1/embeddings"]
    sagemaker_paths = ["/endpoints/m/invocations", "/endpoints/m/invocations-response-stream"]
    with host.connect_and_send(["stick"]):
        try:
            wait_until(lambda: "predict_timeout" in host.get("/ping").text, seconds=10)
            before = host.metric("carpool_turned_away_total")
            for path in paths:
                assert host.post(ask("a"), path=path).status_code == 429
            for path in sagemaker_paths:
                assert host.post(ask("a"), path=path).json()["OriginalStatusCode"] == 429
            assert host.metric("carpool_turned_away_total") == before + 7
        finally:
            (bundle / "model" / "go").touch()
