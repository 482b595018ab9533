"""Sends a reply's parts as they come, and stops the work behind them if the caller leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from carpool.errors import CarpoolError
from carpool_deploy.hosts.backend import Parts


class Relay(Response):
    """Unlike a `StreamingResponse`, it waits for the first part before it commits to a status."""

    def __init__(
        self, parts: Parts, watch: Callable[[Receive], Coroutine[Any, Any, None]] | None = None
    ) -> None:
        """`watch` returns when the caller has left."""
        self._parts = parts
        self._watch = watch or _disconnection

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(send))
        watching = asyncio.create_task(self._watch(receive))
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            sending.cancel()
            # Once a stream has begun, the only way to report a lost backend is to cut it.
            with suppress(asyncio.CancelledError, CarpoolError):
                await sending

    async def _send(self, send: Send) -> None:
        has_begun = False
        async with aclosing(self._parts):
            async for part in self._parts:
                if not has_begun:
                    length = {"Content-Length": str(len(part.body))} if part.last else {}
                    headers = [(k.encode(), v.encode()) for k, v in (part.headers | length).items()]
                    await send(
                        {"type": "http.response.start", "status": part.status, "headers": headers}
                    )
                    has_begun = True
                await send(
                    {"type": "http.response.body", "body": part.body, "more_body": not part.last}
                )


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
