"""Request bodies, whole or as they arrive, in bounded time and memory."""

import asyncio
from collections import deque
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request

from carpool.errors import Cancelled, TimedOut, TooBig
from carpool.platform.units import MIB
from carpool.settings import Settings

_SLOWEST_BYTES_PER_SECOND = 16 * 1024
_PIECES_AHEAD = 4


async def read_body(request: Request, settings: Settings) -> bytes:
    def check_size(size: int) -> None:
        if size > settings.max_body_mb * MIB:
            raise TooBig(
                f"the body is over {settings.max_body_mb} MiB (max_body_mb); send it in parts"
            )

    check_size(int(request.headers.get("Content-Length", 0)))
    body = bytearray()
    due = asyncio.get_running_loop().time() + settings.client_timeout
    try:
        async with asyncio.timeout_at(due) as wait:
            async for piece in request.stream():
                body += piece
                check_size(len(body))
                wait.reschedule(due + len(body) / _SLOWEST_BYTES_PER_SECOND)
    except ClientDisconnect:
        raise Cancelled("the upload was cut off") from None
    except TimeoutError:
        raise _too_slow(settings.client_timeout) from None
    return bytes(body)


class Upload:
    """A data set on its way from the HTTP thread to the service, read as fast as it is taken."""

    def __init__(self, request: Request, timeout: float) -> None:
        self._stream = request.stream()
        self._timeout = timeout
        self._pieces: deque[bytes | TimedOut] = deque()
        self._room = asyncio.Semaphore(_PIECES_AHEAD)
        self._loop = asyncio.get_running_loop()

    async def receive_all(self) -> None:
        """Returns when the body has ended or stalled, and raises if it is cut off."""
        try:
            while piece := await asyncio.wait_for(anext(self._stream, b""), self._timeout):
                await self._room.acquire()
                self._pieces.append(piece)
            self._pieces.append(b"")
        except TimeoutError:
            self._pieces.append(_too_slow(self._timeout))

    def take(self) -> bytes | None:
        """Gives the next piece as `RawRequest.more` does. Any thread may call it."""
        if not self._pieces:
            return None
        with suppress(RuntimeError):  # The loop has just closed.
            self._loop.call_soon_threadsafe(self._room.release)
        if isinstance(piece := self._pieces.popleft(), TimedOut):
            raise piece
        return piece


def _too_slow(seconds: float) -> TimedOut:
    return TimedOut(f"the body did not arrive in time ({seconds:g} s, client_timeout)")
