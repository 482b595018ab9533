"""JSON Lines and CSV bodies, on every host."""

import json
import socket
from http.client import HTTPConnection

import pytest

from support.in_process import ask, events
from support.names import SMOL, S
from support.oracle import oracle
from support.servers import wait_until

JSON_LINES = "application/jsonlines"


def line(prompt, **parameters):
    return json.dumps(ask(prompt, max_new_tokens=2, **parameters)).encode() + b"\n"


def solo(prompt, tokens=2):
    return {"generated_text": oracle(SMOL).text(prompt, max_new_tokens=tokens)}


def test_one_line_for_each_record_in_order(server):
    body = line(S) + b"{broken\r\n\n" + line("") + line("Hi", stream=True) + line(["Hi"])
    records, plain = server.together((body, JSON_LINES), ask(S, max_new_tokens=2))
    first, *bad, last = events(records.text)
    assert (first, last, plain.json()) == (solo(S), [solo("Hi")], solo(S))
    assert [(error["code"], error["line"]) for error in bad] == [(400, 2), (400, 4), (400, 5)]


def test_csv(server):
    reply = server.post('"fine, thanks"\r\nfine, thanks\r\n'.encode("utf-16"), "text/csv")
    quoted, unquoted = events(reply.text)
    assert quoted == solo("fine, thanks", 30) and "in quotes" in unquoted["error"]
    assert reply.headers["Content-Type"] == JSON_LINES
    assert server.post(b"\n", "text/csv").status_code == 400


@pytest.mark.only_on("embedded")
def test_a_client_may_upload_everything_before_it_reads(server):
    """The body is far over max_body_mb, and the replies are more than sockets can hold."""
    count, junk = 60_000, b"x" * 99 + b"\n"
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    body = line(S) + junk * count + b"y" * 2**21 + b"\n" + line("Hi")
    connection.request("POST", "/invocations", body, {"Content-Type": JSON_LINES})
    first, *bad, too_long, last = events(connection.getresponse().read().decode())
    assert (first, last, too_long["code"]) == (solo(S), solo("Hi"), 413)
    assert [error["line"] for error in bad] == list(range(2, count + 2))


@pytest.mark.only_on("embedded")
def test_answers_come_while_the_upload_is_open_and_stop_when_the_caller_leaves(server):
    host, port = server.url.removeprefix("http://").split(":")
    head = f"POST /invocations HTTP/1.1\r\nHost: {host}\r\nContent-Type: {JSON_LINES}\r\n"
    endless = json.dumps(ask(S, max_new_tokens=4000, ignore_eos=True)).encode()
    with socket.create_connection((host, int(port)), timeout=60) as link:
        link.sendall(f"{head}Content-Length: 999999\r\n\r\n".encode() + line(S) + endless + b"\n")
        assert any(b"generated_text" in received for received in link.makefile("rb"))
        assert server.metric("carpool_kv_used_ratio") > 0
    wait_until(lambda: server.metric("carpool_kv_used_ratio") == 0, 20)
