"""Bounds on what a caller can hold at the socket, which uvicorn does not set."""

import asyncio
import logging
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from carpool.errors import CarpoolError, TimedOut, TooBig
from carpool.protocol.wire import Reply

log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 64 * 1024

Addresses = tuple[tuple[object, ...], tuple[object, ...]]
"""The host and port at the caller's end of a connection, and those at the server's."""


class Guards:
    """The guards of all open connections, and the middleware that tells each of its replies."""

    def __init__(self, app: ASGIApp, timeout: float) -> None:
        self.timeout = timeout
        self.by_addresses: dict[Addresses, ConnectionGuard] = {}
        self._app = app

    def make_protocol(self, **options: Any) -> asyncio.Protocol:
        """Makes the protocol that uvicorn would choose, with a guard around it."""
        return ConnectionGuard(AutoHTTPProtocol(**options), self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guard = self.by_addresses.get(_addresses(scope["client"], scope["server"]))
        try:
            await self._app(scope, receive, send)
        finally:
            if guard:
                guard.on_reply_complete()

    def abort_all(self) -> None:
        for guard in list(self.by_addresses.values()):
            guard.transport.abort()


class ConnectionGuard(asyncio.Protocol):
    """A wrapper for an HTTP protocol that ends slow headers, long headers and unread replies.

    It has a parser of its own, only to learn where each request's head and body end.
    """

    transport: asyncio.Transport

    def __init__(self, http: asyncio.Protocol, guards: Guards) -> None:
        self._http = http
        self._guards = guards
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(cast(Any, self))
        self._received_bytes = 0
        self._head_bytes = 0
        self._is_in_body = False
        self._num_unanswered = 0
        self._is_refused = False
        self._request_timer: asyncio.TimerHandle | None = None
        self._reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._addresses = _addresses(
            transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        )
        self._guards.by_addresses[self._addresses] = self
        # Even one unsent byte would hold up a close, so `pause_writing` must hear of it.
        self.transport.set_write_buffer_limits(0)
        self._start_request_timer()
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._guards.by_addresses.get(self._addresses) is self:
            del self._guards.by_addresses[self._addresses]
        self._stop_request_timer()
        self._stop_reader_timer()
        del self._parser  # It refers back to this guard, which would wait for the collector.
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._is_refused and not self.transport.is_closing():
            size = len(data) if self._is_in_body else _MAX_HEAD_BYTES - self._head_bytes
            self._pass_on(data[:size])
            data = data[size:]
            if self._head_bytes == _MAX_HEAD_BYTES:
                self._refuse(TooBig(f"the headers are over {_MAX_HEAD_BYTES // 1024} KiB"))
        self._time_unwanted_bytes()

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        self._stop_reader_timer()
        self._http.resume_writing()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._is_in_body = True
        self._num_unanswered += 1
        self._stop_request_timer()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        self._stop_request_timer()

    def on_reply_complete(self) -> None:
        self._num_unanswered -= 1
        if self._is_refused and not self._num_unanswered:
            self.transport.close()
        self._time_unwanted_bytes()

    def _pass_on(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if not self._is_in_body:
            self._head_bytes += len(data)
        # The wrapped protocol answers whatever is not plain HTTP.
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parser.feed_data(data)
        self._http.data_received(data)

    def _time_unwanted_bytes(self) -> None:
        """No route waits for a head that has begun, or for a body whose reply has left."""
        is_body_unwanted = self._is_in_body and not self._num_unanswered
        if (self._head_bytes or is_body_unwanted) and not self.transport.is_closing():
            self._start_request_timer()

    def _start_request_timer(self) -> None:
        if not self._request_timer:
            self._request_timer = self._loop.call_later(self._guards.timeout, self._time_out)

    def _stop_request_timer(self) -> None:
        if self._request_timer:
            self._request_timer.cancel()
            self._request_timer = None

    def _time_out(self) -> None:
        seconds = self._guards.timeout
        self._refuse(
            TimedOut(f"the headers did not arrive in time ({seconds:g} s, client_timeout)")
        )

    def _refuse(self, error: CarpoolError) -> None:
        """Only a head that has begun is answered, and never in the middle of an earlier reply."""
        if self._is_refused:
            return
        self._is_refused = True
        if self._num_unanswered:
            self.transport.pause_reading()
            return
        if self._head_bytes:
            self.transport.write(_closing_reply(error))
        self.transport.close()

    def _watch_reader(self, earlier_progress: tuple[int, int] | None) -> None:
        """A caller may put off reading while it uploads, or while we hold its upload back."""
        progress = (self.transport.get_write_buffer_size(), self._received_bytes)
        is_uploading = self._is_in_body and self._num_unanswered == 1
        is_held_back = is_uploading and not self.transport.is_reading()
        if progress == earlier_progress and not is_held_back:
            log.warning("Cutting off a caller who has stopped reading (client_timeout)")
            self.transport.abort()
            return
        timeout = self._guards.timeout
        self._reader_timer = self._loop.call_later(timeout, self._watch_reader, progress)

    def _stop_reader_timer(self) -> None:
        if self._reader_timer:
            self._reader_timer.cancel()


def _addresses(client: Any, server: Any) -> Addresses:
    """An IPv6 address has two more parts, and a caller who has already left has no address."""
    return tuple(client or ())[:2], tuple(server or ())[:2]


def _closing_reply(error: CarpoolError) -> bytes:
    reply = Reply.refusal(error)
    body = reply.body.encode()
    headers = reply.headers | {"Content-Length": str(len(body)), "Connection": "close"}
    head = f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{head}\r\n".encode() + body
