"""Sends a reply's chunks as they come, and stops the work if the caller leaves."""

import asyncio
from contextlib import aclosing

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from carpool_deploy.server.backend import Chunk, Chunks
from carpool_deploy.server.uploads import Upload


class StreamingReply(Response):
    """A response that takes its status from its first chunk.

    Starlette's `StreamingResponse` needs the status beforehand. It would not notice a caller who
    leaves while that chunk is awaited, and it would throw away a body that is still arriving.
    """

    def __init__(self, chunks: Chunks, upload: Upload | None = None) -> None:
        self._chunks = chunks
        self._upload = upload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(self._raise_on_disconnect(receive))
                await self._send_all(send)
                listening.cancel()
        except* ClientDisconnect:
            pass  # The task group has cancelled the sending, which has closed the chunks.

    async def _raise_on_disconnect(self, receive: Receive) -> None:
        if self._upload:
            await self._upload.receive_all()
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def _send_all(self, send: Send) -> None:
        has_begun = False
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                if not has_begun:
                    await _send_head(send, chunk)
                    has_begun = True
                await send(
                    {"type": "http.response.body", "body": chunk.body, "more_body": not chunk.last}
                )


async def _send_head(send: Send, first: Chunk) -> None:
    headers = MutableHeaders(first.headers)
    if first.last:
        headers["Content-Length"] = str(len(first.body))
    await send({"type": "http.response.start", "status": first.status, "headers": headers.raw})
