"""Sends a reply's chunks as they come, and stops the work if the caller leaves."""

import asyncio
from contextlib import aclosing, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from carpool_deploy.server.backend import Chunks
from carpool_deploy.server.uploads import Upload


class StreamingReply(Response):
    """Unlike a `StreamingResponse`, it waits for the first chunk before it commits to a status."""

    def __init__(self, chunks: Chunks, upload: Upload | None = None) -> None:
        self._parts = chunks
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
            async for chunk in self._parts:
                if not has_begun:
                    length = {"Content-Length": str(len(chunk.body))} if chunk.last else {}
                    headers = [
                        (k.encode(), v.encode()) for k, v in (chunk.headers | length).items()
                    ]
                    await send(
                        {"type": "http.response.start", "status": chunk.status, "headers": headers}
                    )
                    has_begun = True
                await send(
                    {"type": "http.response.body", "body": chunk.body, "more_body": not chunk.last}
                )
