"""Drives an OpenAI-style completions route with streamed requests."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass
from itertools import accumulate
from urllib.parse import urlsplit

import aiohttp
import numpy as np

from carpool.errors import SetupError
from carpool_deploy.api_key import key_headers
from carpool_deploy.bench.report import Figures
from carpool_deploy.bench.workloads import WARM_UP, Contender, Item, Workload

_REQUEST_SECONDS = 900


@dataclass(frozen=True)
class _Timing:
    """One streamed answer's seconds to its first token and to its end, and its length."""

    first_token: float
    total: float
    tokens: int


def measure(
    url: str, model: str | None, workloads: list[Workload], runs: int, rate: float | None
) -> Figures:
    """`url` is a server's root, or the whole address of a route that takes completion bodies."""
    if urlsplit(url).scheme not in ("http", "https"):
        raise SetupError(f"--url must start with http:// or https://, as in http://{url}")
    try:
        return asyncio.run(
            _measure(url.rstrip("/").removesuffix("/v1"), model, workloads, runs, rate)
        )
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"no answer from {url} ({error}); is the server running?") from None


def contender(url: str) -> Contender:
    """Sends each item to the server at `url` as a streamed request of its own, all at once."""

    async def send_all(items: list[Item]) -> int:
        async with _session() as session:
            client = _Client(session, f"{url}/v1/completions", "model")
            timings = await asyncio.gather(*(client.send(item, 0) for item in items))
        return sum(timing.tokens for timing in timings if timing)

    return lambda items: asyncio.run(send_all(items))


def _session() -> aiohttp.ClientSession:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(_REQUEST_SECONDS)
    return aiohttp.ClientSession(connector=connector, timeout=timeout, headers=key_headers())


async def _measure(
    url: str, model: str | None, workloads: list[Workload], runs: int, rate: float | None
) -> Figures:
    async with _session() as session:
        is_root = not urlsplit(url).path
        if is_root and not model:
            async with session.get(f"{url}/v1/models") as reply:
                model = (await reply.json())["data"][0]["id"] if reply.ok else None
        client = _Client(session, f"{url}/v1/completions" if is_root else url, model or "model")
        await client.run(WARM_UP, None, seed=0)
        figures = {w.name: await _summarise(client, w, runs, rate) for w in workloads}
    return {"model": client.model, "workloads": figures}


async def _summarise(
    client: "_Client", workload: Workload, runs: int, rate: float | None
) -> dict[str, float]:
    rates, answered, refused = [], [], 0
    for run in range(runs):
        started = time.perf_counter()
        outcomes = await client.run(workload, rate, seed=run)
        timings = [timing for timing in outcomes if timing]
        rates.append(sum(timing.tokens for timing in timings) / (time.perf_counter() - started))
        answered += timings
        refused += len(outcomes) - len(timings)
    if not answered:
        raise SetupError(f"the server refused every request of {workload.name}; lower --rate")
    figures = {"tokens_per_s": statistics.median(rates)}
    for name in ("first_token", "total"):
        seconds = [getattr(timing, name) for timing in answered]
        figures |= {f"{name}_p{p}_ms": float(np.percentile(seconds, p)) * 1000 for p in (50, 99)}
    return figures | {"refused": refused}


@dataclass(frozen=True)
class _Client:
    """A load generator for one completions route."""

    session: aiohttp.ClientSession
    url: str
    model: str

    async def run(self, workload: Workload, rate: float | None, seed: int) -> list[_Timing | None]:
        items = workload.items()
        # Seeded, so that two servers meet the same arrivals.
        gap = random.Random(seed).expovariate
        delays = accumulate((gap(rate) if rate else 0.0 for _ in items[1:]), initial=0.0)
        return await asyncio.gather(*map(self.send, items, delays))

    async def send(self, item: Item, delay: float) -> _Timing | None:
        """`None` if the server was too busy to take it."""
        await asyncio.sleep(delay)
        body = {
            "model": self.model,
            "prompt": item.prompt,
            "max_tokens": item.new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        started, first_token, last_event = time.perf_counter(), 0.0, b"{}"
        async with self.session.post(self.url, json=body) as reply:
            if reply.status in (429, 503):
                return None
            if not reply.ok:
                raise SetupError(
                    f"the server answered {reply.status}: {(await reply.text())[:300]}"
                )
            async for line in reply.content:
                event = line.removeprefix(b"data:").strip()
                if event.startswith(b"{"):
                    first_token = first_token or time.perf_counter() - started
                    last_event = event
        usage = json.loads(last_event).get("usage")
        if not usage:
            raise SetupError(f"a stream ended without its usage: {last_event[:300]!r}")
        return _Timing(first_token, time.perf_counter() - started, usage["completion_tokens"])
