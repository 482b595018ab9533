"""Sends calls of every kind to one host, steadily and in bursts, and checks every answer."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import psutil

from soak.traffic import Refusal, read_results
from support.servers import serving, wait_until

MAX_REQUESTS = 16
STEADY_CLIENTS = 12
BURST = 10 * MAX_REQUESTS
ROUND = 500
MAX_GROWTH = 0.05
# The KV memory is small enough to force preemptions.
SETTINGS = {"max_requests": MAX_REQUESTS, "kv_cache_mb": 0.5, "max_batch_delay": 5}
SETTINGS |= {"dtype": "float32", "threads": 1}
# The heap has a fixed size, as in the LMI image.
ENVIRONMENT = {"JAVA_OPTS": "-Xms256m -Xmx256m -XX:+AlwaysPreTouch", "OMP_NUM_THREADS": "1"}


@dataclass
class Outcome:
    """What one host did with its calls."""

    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    resident_bytes: list = field(default_factory=list)
    """The memory of all the server's processes, after each round."""

    @property
    def growth(self):
        """The share by which memory grew after the first quarter of the rounds."""
        warm = self.resident_bytes[len(self.resident_bytes) // 4 :]
        return max(warm) / warm[0] - 1


def soak(host, model_id, pool, num_requests):
    """Each round draws from the pool without repeats, so no two open requests are alike."""
    outcome = Outcome()
    chance = random.Random(host)
    with serving(host, model_id, env=ENVIRONMENT, **SETTINGS) as server:
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        for num_sent in range(0, num_requests, ROUND):
            calls = chance.sample(pool, min(ROUND, num_requests - num_sent))
            asyncio.run(_round(server, calls, outcome))
            wait_until(lambda: server.metric("carpool_kv_used_ratio") == 0, seconds=30)
            outcome.resident_bytes.append(sum(p.memory_info().rss for p in processes))
        outcome.counts["preemptions"] = int(server.metric("carpool_preemptions_total"))
        if "Traceback" in server.log:
            outcome.faults.append(server.log[server.log.index("Traceback") :][:2000])
    return outcome


async def _round(server, calls, outcome):
    burst = calls[:BURST]
    steady = iter(calls[BURST:])
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(120)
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

        await asyncio.gather(*(client() for _ in range(STEADY_CLIENTS)))
        await asyncio.gather(*map(send, burst))


async def _leave_early(session, call):
    with suppress(TimeoutError):
        async with asyncio.timeout(random.uniform(0.001, 0.03)), _post(session, call) as reply:
            await reply.content.readany()
            reply.close()


async def _check(session, call, shares_status, counts):
    """Sends the call until it is let in, and describes what is wrong with its reply."""
    while True:
        try:
            async with _post(session, call) as reply:
                results = read_results(await reply.text())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return f"lost: {error!r}"
        match results:
            case [Refusal(code=429)]:
                counts["refused"] += 1
                await asyncio.sleep(random.uniform(0.05, 0.5))
            case _:
                break
    counts["checked"] += 1
    is_right_status = reply.status == call.status or (shares_status and reply.status == 200)
    if is_right_status and call.is_answered_by(results):
        return None
    return f"got {reply.status} {results}, and transformers gives {call.status} {call.expected}"


def _post(session, call):
    return session.post("/invocations", data=call.body, headers={"Content-Type": call.content_type})
