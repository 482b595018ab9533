"""Many clients upload everything before they read, so what they leave unread waits on disk."""

import asyncio
import os
import tempfile
from contextlib import aclosing
from dataclasses import replace
from typing import IO

from carpool.errors import Unavailable
from carpool_deploy.server.backend import Chunks

_READ_BYTES = 256 * 1024


async def spooled(chunks: Chunks) -> Chunks:
    """Yields the same reply, but takes it from the backend however slowly it is read."""
    async with aclosing(chunks):
        first = await anext(chunks)
        if first.last:
            yield first
            return
        try:
            with tempfile.TemporaryFile() as file:
                async with aclosing(_Spool(file, chunks)) as spool:
                    yield first
                    while piece := await spool.read():
                        yield replace(first, body=piece)
        except OSError as error:
            raise Unavailable(f"the server cannot keep the reply ({error.strerror})") from None
        yield replace(first, body=b"", last=True)


class _Spool:
    """A queue of bytes in a file, which a task of its own fills from a reply's chunks."""

    def __init__(self, file: IO[bytes], chunks: Chunks) -> None:
        self._file = file
        self._num_written = 0
        self._num_read = 0
        self._changed = asyncio.Event()
        self._filling = asyncio.create_task(self._fill(chunks))
        self._filling.add_done_callback(lambda _: self._changed.set())

    async def read(self) -> bytes:
        """Waits for the next bytes. They are empty at the end of the reply."""
        while self._num_read == self._num_written:
            if self._filling.done():
                self._filling.result()  # This raises whatever ended the reply early.
                return b""
            self._file.truncate(0)
            self._num_read = self._num_written = 0
            self._changed.clear()
            await self._changed.wait()
        size = min(_READ_BYTES, self._num_written - self._num_read)
        # A buffered read would first retry a write that has failed on a full disk.
        piece = os.pread(self._file.fileno(), size, self._num_read)
        self._num_read += len(piece)
        return piece

    async def aclose(self) -> None:
        self._filling.cancel()
        await asyncio.gather(self._filling, return_exceptions=True)

    async def _fill(self, chunks: Chunks) -> None:
        async for chunk in chunks:
            self._file.seek(self._num_written)
            self._file.write(chunk.body)
            self._file.flush()
            self._num_written += len(chunk.body)
            self._changed.set()
