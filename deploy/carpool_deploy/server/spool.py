"""Many clients upload everything before they read, so what they leave unread waits on disk."""

import asyncio
import os
import tempfile
from contextlib import aclosing
from dataclasses import replace

from carpool.errors import Unavailable
from carpool_deploy.server.backend import Chunk, Chunks

_READ_BYTES = 256 * 1024


async def spooled(chunks: Chunks) -> Chunks:
    async with aclosing(chunks):
        head = await anext(chunks)
        if head.last:
            yield head
            return
        try:
            async with aclosing(_through_a_file(head, chunks)) as relayed:
                async for chunk in relayed:
                    yield chunk
        except OSError as error:
            raise Unavailable(f"the server cannot keep the reply ({error.strerror})") from None


async def _through_a_file(head: Chunk, chunks: Chunks) -> Chunks:
    arrived, written, sent = asyncio.Event(), 0, 0

    async def fill() -> None:
        nonlocal written
        try:
            async for chunk in chunks:
                file.seek(written)
                file.write(chunk.body)
                file.flush()
                written += len(chunk.body)
                arrived.set()
        finally:
            arrived.set()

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
                piece = os.pread(file.fileno(), min(_READ_BYTES, written - sent), sent)
                sent += len(piece)
                yield replace(head, body=piece)
            filling.result()
            yield replace(head, body=b"", last=True)
        finally:
            filling.cancel()
            await asyncio.wait([filling])
