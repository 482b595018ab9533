"""A real model at its peak rate, and then with ten times as many arrivals."""

import asyncio
import random
import statistics
import time
from collections import defaultdict

import aiohttp

from support.in_process import ask
from support.names import SMOL
from support.servers import serving

MAX_REQUESTS = 64
SECONDS, SETTLING_SECONDS, TURNS = 14, 3, 2
BODIES = [ask(f"{n} plus one is", max_new_tokens=16, ignore_eos=True) for n in range(16)]


def overload(host):
    with serving(host, SMOL, max_requests=MAX_REQUESTS, speculation=False) as server:
        alone = [server.post(body).json() for body in BODIES]
        return asyncio.run(_measure(server.url, alone))


async def _measure(url, alone):
    seconds, rates = defaultdict(list), defaultdict(list)
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def send():
            number, sent = random.randrange(len(BODIES)), time.monotonic()
            async with session.post("/invocations", json=BODIES[number]) as reply:
                answer = await reply.json()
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
                async with session.get("/ping", raise_for_status=True):
                    seconds["ping"].append(time.monotonic() - sent)
                await asyncio.sleep(1)

        for load in ("peak", "overload") * TURNS:
            answered, due = [], time.monotonic()
            start, end = due + SETTLING_SECONDS, due + SECONDS
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(ping())
                for _ in range(MAX_REQUESTS if load == "peak" else 0):
                    tasks.create_task(client())
                while load == "overload" and due < end:
                    due += random.expovariate(10 * max(rates["peak"]))
                    await asyncio.sleep(due - time.monotonic())
                    tasks.create_task(send())
            rates[load].append(_rate(answered, start, end))
    peak, useful = (statistics.mean(rates[load]) for load in ("peak", "overload"))
    return peak, useful, statistics.median(seconds["refusal"]), max(seconds["ping"])


def _rate(times, start, end):
    """Answers come in waves, which would sway a plain count. A fitted line evens them out."""
    within = [(moment, count) for count, moment in enumerate(times) if start <= moment <= end]
    return statistics.linear_regression(*zip(*within, strict=True)).slope
