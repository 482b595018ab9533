"""A real model at its peak rate, and then with ten times as many arrivals.

The load shares the server's cores, so it is one loop over plain sockets, with no task or client
library. Under overload it wakes once a tick, which can only lengthen the times that it reports.
"""

import json
import random
import selectors
import socket
import statistics
import time
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

import httptools

from support.in_process import ask
from support.names import SMOL
from support.servers import serving

MAX_REQUESTS = 64
OVERLOAD = 10
TURNS = 5  # A shared machine drifts, so the two loads take turns.
SECONDS = 12
SETTLING_SECONDS = 3
TICK_SECONDS = 0.02
BODIES = [ask(f"{n} plus one is", max_new_tokens=16, ignore_eos=True) for n in range(16)]


@dataclass(frozen=True)
class Outcome:
    """Answers per second under the two loads, and how quick the server stayed."""

    peak_rate: float
    overload_rate: float
    median_refusal_seconds: float
    slowest_ping_seconds: float

    @property
    def share(self):
        return self.overload_rate / self.peak_rate

    @property
    def meets_goals(self):
        is_quick = self.median_refusal_seconds <= 0.1 and self.slowest_ping_seconds <= 2
        return self.share >= 0.85 and is_quick


def overload(host):
    with serving(host, SMOL, max_requests=MAX_REQUESTS, speculation=False) as server:
        return measure(server, TURNS, SECONDS, SETTLING_SECONDS)


def measure(server, turns, seconds, settling_seconds):
    load = _Load(server, seconds, settling_seconds)
    peak_rates, overload_rates = [], []
    for _ in range(turns):
        peak_rates.append(load.from_waiting_clients())
        overload_rates.append(load.from_arrivals(OVERLOAD * statistics.mean(peak_rates)))
    return Outcome(
        statistics.mean(peak_rates),
        statistics.mean(overload_rates),
        statistics.median(load.refusal_seconds),
        max(load.ping_seconds),
    )


class _Request:
    """A request's bytes, and the JSON that answers it."""

    def __init__(self, path, body, expected):
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        self.data = (head + body).encode()
        self.expected = expected


PING = _Request("/ping", "", {"status": "Healthy"})


class _Connection:
    """A socket that carries one request at a time."""

    def __init__(self, address):
        self.socket = socket.create_connection(address)
        self.parser = httptools.HttpResponseParser(self)

    def send(self, request):
        self.request = request
        self.sent_at = time.monotonic()
        self.body = b""
        self.is_answered = False
        self.socket.sendall(request.data)

    def receive(self):
        data = self.socket.recv(65536)
        assert data, "the server closed a connection"
        self.parser.feed_data(data)

    def on_body(self, piece):
        self.body += piece

    def on_message_complete(self):
        self.is_answered = True


class _Pool:
    """Connections that are kept open, of which there are as many as requests were open at once."""

    def __init__(self, address):
        self.num_open = 0
        self._address = address
        self._idle = []
        self._selector = selectors.DefaultSelector()

    def send(self, request):
        if self._idle:
            connection = self._idle.pop()
        else:
            connection = _Connection(self._address)
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)
        connection.send(request)
        self.num_open += 1

    def answered(self, timeout):
        """Yields the connections whose replies are complete."""
        for key, _ in self._selector.select(timeout):
            connection = key.data
            connection.receive()
            if connection.is_answered:
                self.num_open -= 1
                yield connection
                self._idle.append(connection)

    def close(self):
        for key in self._selector.get_map().values():
            key.fileobj.close()
        self._selector.close()


class _Load:
    """The two loads. Each runs for one turn, and gives the rate of right answers."""

    def __init__(self, server, seconds, settling_seconds):
        self.refusal_seconds = []
        self.ping_seconds = []
        self._address = ("127.0.0.1", urlsplit(server.url).port)
        self._seconds = seconds
        self._settling_seconds = settling_seconds
        self._requests = [
            _Request("/invocations", json.dumps(body), server.post(body).json()) for body in BODIES
        ]

    def from_waiting_clients(self):
        with closing(self._begin_turn()):
            num_ready = MAX_REQUESTS
            while time.monotonic() < self._ends_at:
                for _ in range(num_ready):
                    self._pool.send(random.choice(self._requests))
                self._ping_if_due()
                num_ready = self._read_replies(timeout=1)
            return self._end_turn()

    def from_arrivals(self, rate):
        with closing(self._begin_turn()):
            next_arrival = time.monotonic()
            while (now := time.monotonic()) < self._ends_at:
                while next_arrival <= now:
                    self._pool.send(random.choice(self._requests))
                    next_arrival += random.expovariate(rate)
                self._ping_if_due()
                time.sleep(TICK_SECONDS)
                self._read_replies(timeout=0)
            return self._end_turn()

    def _begin_turn(self):
        self._pool = _Pool(self._address)
        self._answer_times = []
        self._began_at = self._next_ping = time.monotonic()
        self._ends_at = self._began_at + self._seconds
        return self._pool

    def _end_turn(self):
        """Answers come in waves, which would sway a plain count. A fitted line evens them out."""
        while self._pool.num_open:
            assert time.monotonic() < self._ends_at + 120, "a request was never answered"
            self._read_replies(timeout=1)
        settled_at = self._began_at + self._settling_seconds
        times = [moment for moment in self._answer_times if settled_at <= moment <= self._ends_at]
        return statistics.linear_regression(times, range(len(times))).slope

    def _ping_if_due(self):
        if time.monotonic() >= self._next_ping:
            self._pool.send(PING)
            self._next_ping += 1

    def _read_replies(self, timeout):
        """Returns the number of requests to the model that have ended."""
        num_ended = 0
        for connection in self._pool.answered(timeout):
            now = time.monotonic()
            if connection.request is PING:
                assert json.loads(connection.body) == PING.expected, connection.body
                self.ping_seconds.append(now - connection.sent_at)
                continue
            num_ended += 1
            if _is_refusal(connection):
                self.refusal_seconds.append(now - connection.sent_at)
            else:
                assert json.loads(connection.body) == connection.request.expected, connection.body
                self._answer_times.append(now)
        return num_ended


def _is_refusal(connection):
    """In a dynamic batch, a refusal may have the status 200."""
    if connection.parser.get_status_code() == 429:
        return True
    return json.loads(connection.body).get("code") == 429
