"""The local port's routes, the same in front of either backend."""

import time
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from carpool.errors import BadRequest, CarpoolError, Unavailable
from carpool.protocol.wire import RawRequest, Reply, is_data_set
from carpool_deploy.server import openapi, sagemaker
from carpool_deploy.server.async_calls import AsyncCalls
from carpool_deploy.server.backend import Chunks
from carpool_deploy.server.errors import refusal, with_errors, with_openai_errors
from carpool_deploy.server.gate import AdmissionGate
from carpool_deploy.server.spool import spooled
from carpool_deploy.server.streaming import StreamingReply
from carpool_deploy.server.uploads import Upload, read_body

_SMALL_BYTES = 64 * 1024
_PLAYGROUND = Path(__file__).with_name("playground.html")
_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; frame-ancestors 'none'"
)


def build_app(gate: AdmissionGate, async_bucket: str | None = None) -> Starlette:
    routes = _Routes(gate)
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
            *AsyncCalls(gate, async_bucket).routes,
            Route("/ping", routes.ping, methods=["GET", "POST"]),
            Route("/metrics", routes.metrics),
            Route("/timeline", routes.timeline),
            Route("/v1/models", routes.models),
            Route("/openapi.json", routes.openapi),
            Route("/", routes.playground),
        ],
        exception_handlers={CarpoolError: _error_response, HTTPException: _error_response},
    )


class _Routes:
    def __init__(self, gate: AdmissionGate) -> None:
        self._gate = gate
        self._backend = gate.backend
        self._started = int(time.time())

    async def invocations(self, request: Request) -> Response:
        content_type = request.headers.get("Content-Type")
        is_small = int(request.headers.get("Content-Length", _SMALL_BYTES)) < _SMALL_BYTES
        if self._backend.streams_uploads and is_data_set(content_type) and not is_small:
            upload = Upload(self._backend.settings.client_timeout)
            chunks = self._gate.invoke(RawRequest(b"", content_type, more=upload.take))
            return StreamingReply(with_errors(spooled(chunks)), upload)
        return StreamingReply(await self._invoke(request))

    async def openai(self, request: Request) -> Response:
        return StreamingReply(with_openai_errors(await self._invoke(request)))

    async def endpoint(self, request: Request) -> Response:
        return StreamingReply(sagemaker.invoke_endpoint(await self._invoke(request)))

    async def endpoint_stream(self, request: Request) -> Response:
        chunks = await self._invoke(request, "X-Amzn-SageMaker-Accept")
        return StreamingReply(sagemaker.invoke_endpoint_with_response_stream(chunks))

    async def ping(self, request: Request) -> Response:
        if fault := await self._backend.status("fault"):
            raise Unavailable(fault)
        return JSONResponse({"status": "Healthy"})

    async def metrics(self, request: Request) -> Response:
        text = await self._backend.status("metrics") + self._gate.metrics()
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

    async def openapi(self, request: Request) -> Response:
        return JSONResponse(openapi.document())

    async def _invoke(self, request: Request, accept_header: str = "Accept") -> Chunks:
        """For a route that gives errors a shape of its own, so that they must come as chunks."""
        try:
            body = await read_body(request, self._backend.settings)
        except CarpoolError as error:
            return refusal(error)
        headers = request.headers
        raw = RawRequest(body, headers.get("Content-Type"), headers.get(accept_header))
        return with_errors(self._gate.invoke(raw))


async def _error_response(request: Request, error: Exception) -> Response:
    """It awaits nothing, but Starlette would send a plain function to another thread."""
    if isinstance(error, HTTPException):
        message = f"{error.detail}; send requests as POST /invocations"
        body = {"error": message, "code": error.status_code}
        return JSONResponse(body, error.status_code, error.headers)
    assert isinstance(error, CarpoolError)
    return _refusal_response(error)


def _refusal_response(error: CarpoolError) -> Response:
    reply = Reply.refusal(error)
    return Response(reply.body, reply.status, reply.headers)
