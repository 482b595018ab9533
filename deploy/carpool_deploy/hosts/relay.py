"""Sends a reply's parts as they come, and stops the work if the caller leaves or stops reading."""

import asyncio
import logging
from contextlib import aclosing, suppress

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from carpool_deploy.hosts.backend import Parts
from carpool_deploy.hosts.uploads import Upload

log = logging.getLogger(__name__)


class Relay(Response):
    """Unlike a `StreamingResponse`, it waits for the first part before it commits to a status."""

    def __init__(self, parts: Parts, patience: float, upload: Upload | None = None) -> None:
        self._parts = parts
        self._patience = patience
        self._upload = upload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send_all(send))
        watching = asyncio.create_task(self._until_the_caller_leaves(receive))
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            sending.cancel()
            with suppress(asyncio.CancelledError):
                await sending

    async def _until_the_caller_leaves(self, receive: Receive) -> None:
        if self._upload:
            await self._upload.receive_all(receive)
        while (await receive())["type"] != "http.disconnect":
            pass

    async def _send_all(self, send: Send) -> None:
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
                body = {"type": "http.response.body", "body": part.body, "more_body": not part.last}
                if not await self._is_taken(send, body):
                    log.warning("Cutting off a caller who has stopped reading (client_timeout)")
                    return

    async def _is_taken(self, send: Send, message: Message) -> bool:
        while True:
            may_read_later = self._upload and self._upload.is_arriving
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience):
                    await send(message)
                return True
            if not may_read_later:
                return False
