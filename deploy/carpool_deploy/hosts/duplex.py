"""Streams a data set in and its answers out at once, in bounded memory."""

import asyncio
import os
import tempfile
from collections import deque
from contextlib import aclosing, suppress
from dataclasses import replace

from starlette.types import Receive

from carpool_deploy.hosts.backend import Parts

_PIECES_AHEAD = 4
_READ_BYTES = 256 * 1024


class Upload:
    """Carries a body from the HTTP thread to the stepping one, no faster than it is taken."""

    def __init__(self) -> None:
        self._pieces: deque[bytes] = deque()
        self._room = asyncio.Semaphore(_PIECES_AHEAD)
        self._loop = asyncio.get_running_loop()

    async def receive_all(self, receive: Receive) -> None:
        while (message := await receive())["type"] != "http.disconnect":
            if message["body"]:
                await self._room.acquire()
                self._pieces.append(message["body"])
            if not message.get("more_body"):
                self._pieces.append(b"")

    def take(self) -> bytes | None:
        if not self._pieces:
            return None
        with suppress(RuntimeError):  # The loop has just closed.
            self._loop.call_soon_threadsafe(self._room.release)
        return self._pieces.popleft()


async def spooled(parts: Parts) -> Parts:
    """Many clients upload everything before they read, so what they leave unread waits on disk."""
    arrived, written, sent = asyncio.Event(), 0, 0

    async def fill() -> None:
        nonlocal written
        try:
            async for part in parts:
                file.seek(written)
                written += file.write(part.body)
                file.flush()
                arrived.set()
        finally:
            arrived.set()

    async with aclosing(parts):
        head = await anext(parts)
        if head.last:
            yield head
            return
        with tempfile.TemporaryFile() as file:
            filling = asyncio.create_task(fill())
            try:
                yield head
                while not filling.done() or sent < written:
                    if sent == written:
                        sent = written = file.truncate(0)
                        await arrived.wait()
                        arrived.clear()
                        continue
                    piece = os.pread(file.fileno(), _READ_BYTES, sent)
                    sent += len(piece)
                    yield replace(head, body=piece)
                filling.result()
                yield replace(head, body=b"", last=True)
            finally:
                filling.cancel()
                await asyncio.wait([filling])
