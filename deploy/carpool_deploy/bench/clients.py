"""Drives a classification server with clients that each send one input at a time."""

import asyncio
import statistics
import time

import aiohttp

from carpool.errors import SetupError
from carpool_deploy.api_key import key_headers
from carpool_deploy.bench.report import Figures

_CLIENTS = (1, 4, 16, 64)
_REQUESTS = 256
_BODY = {"inputs": "This is a test "}


def measure(url: str, runs: int) -> Figures:
    try:
        figures = {f"{n} clients": asyncio.run(_drive(url, n, runs * _REQUESTS)) for n in _CLIENTS}
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"no good answer from {url} ({error}); is it a classifier?") from None
    return {"model": url, "measure": "one input per request", "workloads": figures}


async def _drive(url: str, clients: int, requests: int) -> dict[str, float]:
    seconds: list[float] = []
    async with aiohttp.ClientSession(raise_for_status=True, headers=key_headers()) as session:

        async def client() -> None:
            for _ in range(requests // clients):
                sent = time.perf_counter()
                async with session.post(f"{url.rstrip('/')}/invocations", json=_BODY) as reply:
                    await reply.read()
                seconds.append(time.perf_counter() - sent)

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
    rate = len(seconds) / (time.perf_counter() - started)
    return {"inputs_per_s": rate, "p50_ms": statistics.median(seconds) * 1000}
