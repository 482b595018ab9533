"""Bounds what a caller can hold at the socket, where the routes cannot see. uvicorn does not."""

import asyncio
import logging
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from carpool.errors import CarpoolError, TimedOut, TooBig
from carpool.protocol.wire import Reply

log = logging.getLogger(__name__)

_LONGEST_HEAD_BYTES = 64 * 1024


class _Joining:
    """A transport that sends a reply's head with its body. Apart, each would wake the caller."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._head and data.startswith(b"HTTP/1.1 "):
            self._head = data
            asyncio.get_running_loop().call_soon(self._flush)  # In case no body follows
        else:
            head, self._head = self._head, b""
            self._transport.write(head + data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head:
            self.write(b"")


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timeout = timeout
        self._received = 0
        self._is_in_body = False
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        self._reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        joining: Any = _Joining(transport)
        super().connection_made(joining)
        transport.set_write_buffer_limits(0)  # Even one unsent byte would hold up a close.
        self._head_timer = self.loop.call_later(self._timeout, self._end_slow_head)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._head_timer, self._reader_timer)):
            timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _LONGEST_HEAD_BYTES and not self._is_in_body:
            self._refuse(TooBig(f"the headers are over {_LONGEST_HEAD_BYTES // 1024} KiB"))
        elif self._is_reading_for_nobody() and not self._head_timer:
            self._head_timer = self.loop.call_later(self._timeout, self._end_slow_head)

    def on_headers_complete(self) -> None:
        self._is_in_body = True
        self._stop_head_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body, self._head_bytes = False, 0
        self._stop_head_timer()
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reader_timer:
            self._reader_timer.cancel()

    def _is_reading_for_nobody(self) -> bool:
        """Headers that have begun, or the rest of a body whose reply has left."""
        return self.cycle.response_complete if self._is_in_body else self._head_bytes > 0

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _end_slow_head(self) -> None:
        self._refuse(
            TimedOut(f"the headers did not arrive in time ({self._timeout:g} s, client_timeout)")
        )

    def _refuse(self, error: CarpoolError) -> None:
        """Only a request that has begun is answered, and never in the middle of another's reply."""
        if self.cycle and not self.cycle.response_complete:
            self.cycle.keep_alive = False
            self.flow.pause_reading()
            return
        if self._head_bytes and not self._is_in_body:
            reply = Reply.refusal(error)
            headers = reply.headers | {"Content-Length": len(reply.body), "Connection": "close"}
            lines = [f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}"]
            lines += [f"{name}: {value}" for name, value in headers.items()]
            self.transport.write("\r\n".join([*lines, "", reply.body]).encode())
        self.transport.close()

    def _watch_reader(self, before: tuple[int, int] | None) -> None:
        """A caller may put off reading while it uploads, or while we hold its upload back."""
        now = self.transport.get_write_buffer_size(), self._received
        is_held_back = self._is_in_body and self.flow.read_paused and not self.pipeline
        if now == before and not is_held_back:
            log.warning("Cutting off a caller who has stopped reading (client_timeout)")
            self.transport.abort()
        else:
            self._reader_timer = self.loop.call_later(self._timeout, self._watch_reader, now)
