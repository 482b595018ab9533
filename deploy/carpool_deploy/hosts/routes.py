"""The local port's routes, the same in front of either backend."""

import json
import time
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from carpool.errors import BadRequest, Cancelled, CarpoolError, TooBig, Unavailable
from carpool.machine import MIB
from carpool.protocol.openai import error_object
from carpool.protocol.wire import JSON, RawRequest, Reply, is_data_set, to_json
from carpool_deploy.hosts import sagemaker
from carpool_deploy.hosts.async_calls import AsyncCalls
from carpool_deploy.hosts.backend import Backend, Part, Parts
from carpool_deploy.hosts.duplex import Upload, spooled
from carpool_deploy.hosts.relay import Relay

_SMALL_BYTES = 64 * 1024
_PLAYGROUND = Path(__file__).with_name("playground.html")
_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; frame-ancestors 'none'"
)


def build_app(backend: Backend, async_bucket: str | None = None) -> Starlette:
    routes = _Routes(backend)
    return Starlette(
        routes=[
            Route("/invocations", routes.invocations, methods=["POST"]),
            Route("/", routes.invocations, methods=["POST"]),  # TGI's client posts here.
            Route("/v1/chat/completions", routes.openai, methods=["POST"]),
            Route("/predictions/{name}", routes.invocations, methods=["POST"]),
            Route("/v1/embeddings", routes.openai, methods=["POST"]),
            Route("/v1/completions", routes.openai, methods=["POST"]),
            Route("/endpoints/{name}/invocations", routes.endpoint, methods=["POST"]),
            Route(
                "/endpoints/{name}/invocations-response-stream",
                routes.endpoint_stream,
                methods=["POST"],
            ),
            *AsyncCalls(backend, routes.read_body, async_bucket).routes,
            Route("/ping", routes.ping, methods=["GET", "POST"]),
            Route("/metrics", routes.metrics),
            Route("/timeline", routes.timeline),
            Route("/v1/models", routes.models),
            Route("/", routes.playground),
        ],
        exception_handlers={CarpoolError: _error_response, HTTPException: _error_response},
    )


class _Routes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._started = int(time.time())

    async def invocations(self, request: Request) -> Response:
        content_type = request.headers.get("Content-Type")
        is_small = int(request.headers.get("Content-Length", _SMALL_BYTES)) < _SMALL_BYTES
        if self._backend.streams_uploads and is_data_set(content_type) and not is_small:
            upload = Upload()
            parts = self._backend.invoke(RawRequest(b"", content_type, more=upload.take))
            return Relay(spooled(_with_early_errors(parts)), upload.receive_all)
        return Relay(await self._invoke(request, "Accept"))

    async def openai(self, request: Request) -> Response:
        return Relay(_with_openai_errors(await self._invoke(request, "Accept")))

    async def endpoint(self, request: Request) -> Response:
        return Relay(sagemaker.invoke_endpoint(await self._invoke(request, "Accept")))

    async def endpoint_stream(self, request: Request) -> Response:
        parts = await self._invoke(request, "X-Amzn-SageMaker-Accept")
        return Relay(sagemaker.invoke_endpoint_with_response_stream(parts))

    async def ping(self, request: Request) -> Response:
        if fault := await self._backend.status("fault"):
            raise Unavailable(fault)
        return JSONResponse({"status": "Healthy"})

    async def metrics(self, request: Request) -> Response:
        text = await self._backend.status("metrics")
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")

    async def timeline(self, request: Request) -> Response:
        after = request.query_params.get("after", "0")
        if not after.isdecimal() or len(after) > 18:
            raise BadRequest("after must be a step number")
        return JSONResponse(await self._backend.status("timeline", int(after)))

    async def models(self, request: Request) -> Response:
        name = self._backend.settings.model_name
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "carpool"}
        return JSONResponse({"object": "list", "data": [model]})

    async def playground(self, request: Request) -> Response:
        headers = {"Content-Security-Policy": _PLAYGROUND_POLICY}
        return HTMLResponse(_PLAYGROUND.read_bytes(), headers=headers)

    async def _invoke(self, request: Request, accept_header: str) -> Parts:
        try:
            body = await self.read_body(request)
        except CarpoolError as error:
            return _refusal(error)
        headers = request.headers
        raw = RawRequest(body, headers.get("Content-Type"), headers.get(accept_header))
        return _with_early_errors(self._backend.invoke(raw))

    async def read_body(self, request: Request) -> bytes:
        limit_mb = self._backend.settings.max_body_mb
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > limit_mb * MIB:
                    raise TooBig(f"the body is over {limit_mb} MiB (max_body_mb); send it in parts")
        except ClientDisconnect:
            raise Cancelled("the upload was cut off") from None
        return bytes(body)


async def _refusal(error: CarpoolError) -> Parts:
    yield Part.of(Reply.refusal(error))


async def _with_early_errors(parts: Parts) -> Parts:
    """An error raised before the first part becomes the reply."""
    async with aclosing(parts):
        try:
            yield await anext(parts)
        except CarpoolError as error:
            yield Part.of(Reply.refusal(error))
            return
        async for part in parts:
            yield part


async def _with_openai_errors(parts: Parts) -> Parts:
    """DJL's rolling mode writes errors flat, and OpenAI's client would drop their text."""
    async with aclosing(parts):
        async for part in parts:
            if part.status >= 400 and part.headers.get("Content-Type") == JSON:
                match json.loads(part.body):
                    case {"error": str() as message} | {"message": str() as message}:
                        part = replace(
                            part, body=to_json(error_object(message, part.status)).encode()
                        )
            yield part


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}; send requests as POST /invocations"
        return JSONResponse({"error": message, "code": error.status_code}, error.status_code)
    assert isinstance(error, CarpoolError)
    return JSONResponse(error.as_json(), error.code)
