"""Turns requests away without waiting for a pass, and ends the open ones at a shutdown."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from prometheus_client import CollectorRegistry, Counter, generate_latest

from carpool.errors import Overloaded, Unavailable
from carpool.protocol.wire import RawRequest
from carpool.service.admission import check_requests
from carpool_deploy.server.backend import Backend, Part, Parts


class Door:
    """It belongs to the HTTP thread."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.is_crowded = False
        """Set by each refusal."""
        self._open = 0
        self._closes_at: float | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._registry = CollectorRegistry()
        self._turned_away = Counter(
            "carpool_turned_away", "Requests given a 429 unread.", registry=self._registry
        )

    def check_room(self) -> None:
        try:
            check_requests(self._open, self.backend.settings)
            self.backend.check_room()
        except Overloaded:
            self._turned_away.inc()
            self.is_crowded = True
            raise

    async def invoke(self, raw: RawRequest) -> Parts:
        with self._place():
            async with aclosing(self.backend.invoke(raw)) as parts:
                while part := await self._next(parts):
                    yield part

    def close_in(self, seconds: float) -> None:
        self._closes_at = asyncio.get_running_loop().time() + seconds
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(self._closes_at)

    def metrics(self) -> str:
        return str(generate_latest(self._registry).decode())

    @contextmanager
    def _place(self) -> Iterator[None]:
        self.check_room()
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def _next(self, parts: Parts) -> Part | None:
        try:
            async with asyncio.timeout_at(self._closes_at) as wait:
                self._waits.add(wait)
                return await anext(parts, None)
        except TimeoutError:
            raise Unavailable("the server is shutting down") from None
        finally:
            self._waits.discard(wait)
