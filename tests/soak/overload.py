"""A real model at its peak rate, and then with ten times as many arrivals."""

import asyncio
import json
import random
import statistics
import time
from collections import defaultdict

import httptools

from support.in_process import ask
from support.names import SMOL
from support.servers import serving

MAX_REQUESTS = 64
SECONDS, SETTLING_SECONDS, TURNS = 12, 3, 5  # Many turns, since a shared machine drifts
TICK_SECONDS = 0.02  # Waking for each arrival, the load would take an eighth of a core.
BODIES = [ask(f"{n} plus one is", max_new_tokens=16, ignore_eos=True) for n in range(16)]


def overload(host):
    with serving(host, SMOL, max_requests=MAX_REQUESTS, speculation=False) as server:
        alone = [server.post(body).json() for body in BODIES]
        return asyncio.run(_measure(server.url, alone))


class _Link(asyncio.Protocol):
    """The load shares the server's cores, and a full HTTP client would take a tenth of them."""

    def connection_made(self, transport):
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)

    def send(self, request):
        self._body, self._reply = b"", asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._reply

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, piece):
        self._body += piece

    def on_message_complete(self):
        self._reply.set_result(json.loads(self._body))


def _request(path, body):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


async def _measure(url, alone):
    seconds, rates = defaultdict(list), defaultdict(list)
    requests = [_request("/invocations", json.dumps(body)) for body in BODIES]
    loop, port, idle = asyncio.get_running_loop(), int(url.rpartition(":")[2]), []

    async def call(request):
        link = idle.pop() if idle else (await loop.create_connection(_Link, "127.0.0.1", port))[1]
        answer = await link.send(request)
        idle.append(link)
        return answer

    async def send():
        number, sent = random.randrange(len(BODIES)), time.monotonic()
        answer = await call(requests[number])
        if answer.get("code") == 429:
            seconds["refusal"].append(time.monotonic() - sent)
        else:
            assert answer == alone[number], answer
            answered.append(time.monotonic())

    async def client():
        while time.monotonic() < end:
            await send()

    async def ping():
        while (sent := time.monotonic()) < end:
            assert await call(_request("/ping", "")) == {"status": "Healthy"}
            seconds["ping"].append(time.monotonic() - sent)
            await asyncio.sleep(1)

    for load in ("peak", "overload") * TURNS:
        answered, due = [], time.monotonic()
        start, end = due + SETTLING_SECONDS, due + SECONDS
        async with asyncio.timeout(10 * SECONDS), asyncio.TaskGroup() as tasks:
            tasks.create_task(ping())
            for _ in range(MAX_REQUESTS if load == "peak" else 0):
                tasks.create_task(client())
            while load == "overload" and due < end:
                due += random.expovariate(10 * statistics.mean(rates["peak"]))
                if (wait := due - time.monotonic()) > 0:
                    await asyncio.sleep(max(wait, TICK_SECONDS))
                tasks.create_task(send())
        rates[load].append(_rate(answered, start, end))
        while idle:
            idle.pop().transport.close()
    peak, useful = (statistics.mean(rates[load]) for load in ("peak", "overload"))
    return peak, useful, statistics.median(seconds["refusal"]), max(seconds["ping"])


def _rate(times, start, end):
    """Answers come in waves, which would sway a plain count. A fitted line evens them out."""
    within = [(moment, count) for count, moment in enumerate(times) if start <= moment <= end]
    return statistics.linear_regression(*zip(*within, strict=True)).slope
