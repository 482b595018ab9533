"""Sends the calls to one host, steadily and in bursts, and checks every answer."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import psutil

from soak.traffic import comparable
from support.servers import serving, wait_until

MAX_REQUESTS = 16
BURST = 10 * MAX_REQUESTS
ROUND = 500
# Little enough KV memory to preempt, and a heap of fixed size, as in the LMI image.
SETTINGS = {"max_requests": MAX_REQUESTS, "kv_cache_mb": 0.5, "max_batch_delay": 5}
ENVIRONMENT = {"JAVA_OPTS": "-Xms256m -Xmx256m -XX:+AlwaysPreTouch"}


@dataclass
class Outcome:
    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    resident_bytes: list = field(default_factory=list)
    """Of all the server's processes, after each round."""


def soak(host, model_id, calls):
    outcome = Outcome()
    with serving(host, model_id, env=ENVIRONMENT, **SETTINGS) as server:
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        for start in range(0, len(calls), ROUND):
            asyncio.run(_round(server, calls[start : start + ROUND], outcome))
            wait_until(lambda: server.metric("carpool_kv_used_ratio") == 0, seconds=30)
            outcome.resident_bytes.append(sum(p.memory_info().rss for p in processes))
        outcome.counts["preemptions"] = int(server.metric("carpool_preemptions_total"))
        if "Traceback" in server.log:
            outcome.faults.append(server.log[server.log.index("Traceback") :][:2000])
    return outcome


async def _round(server, calls, outcome):
    steady, burst = iter(calls[BURST:]), calls[:BURST]
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(120)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:

        async def send(call):
            if call.kind == "disconnect":
                await _leave_early(session, call)
                outcome.counts["left"] += 1
            elif fault := await _check(session, call, server.shares_status, outcome.counts):
                outcome.faults.append(f"{call.mark} ({call.kind}): {fault}")

        async def client():
            for call in steady:
                await send(call)

        await asyncio.gather(*(client() for _ in range(MAX_REQUESTS * 3 // 4)))
        await asyncio.gather(*map(send, burst))


async def _leave_early(session, call):
    with suppress(TimeoutError):
        async with asyncio.timeout(random.uniform(0.001, 0.03)), _post(session, call) as reply:
            await reply.content.readany()
            reply.close()


async def _check(session, call, shares_status, counts):
    while True:
        try:
            async with _post(session, call) as reply:
                answer = comparable(await reply.text())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return f"lost: {error!r}"
        match answer:
            case [{"code": 429}]:
                counts["refused"] += 1
                await asyncio.sleep(random.uniform(0.05, 0.5))
            case _:
                break
    counts["checked"] += 1
    if answer != call.answer or reply.status not in (call.status, shares_status and 200):
        return f"got {reply.status} {answer}, and alone {call.status} {call.answer}"
    return None


def _post(session, call):
    return session.post("/invocations", data=call.body, headers={"Content-Type": call.content_type})
