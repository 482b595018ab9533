"""Puts a host's own errors into the reply, whether or not it has begun."""

import json
from contextlib import aclosing
from dataclasses import replace

from carpool.errors import CarpoolError
from carpool.jobs.encoding import to_json
from carpool.protocol.dialects.openai import error_object
from carpool.protocol.wire import JSON, Reply, frame
from carpool_deploy.server.backend import Chunk, Chunks


async def refusal(error: CarpoolError) -> Chunks:
    yield Chunk.of(Reply.refusal(error))


async def with_errors(chunks: Chunks) -> Chunks:
    """An error before the first chunk becomes the reply, and a later one its last line."""
    sent: Chunk | None = None
    async with aclosing(chunks):
        try:
            async for sent in chunks:
                yield sent
        except CarpoolError as error:
            if not sent:
                yield Chunk.of(Reply.refusal(error))
                return
            line = frame(error.as_json(), sent.headers.get("Content-Type", JSON)).encode()
            yield replace(sent, body=line if sent.body.endswith(b"\n") else b"\n" + line, last=True)


async def with_openai_errors(chunks: Chunks) -> Chunks:
    """DJL's rolling mode writes errors flat, and OpenAI's client would drop their text."""
    async with aclosing(chunks):
        async for chunk in chunks:
            if chunk.status >= 400 and chunk.headers.get("Content-Type") == JSON:
                match json.loads(chunk.body):
                    case {"error": str() as message} | {"message": str() as message}:
                        body = to_json(error_object(message, chunk.status)).encode()
                        chunk = replace(chunk, body=body)
            yield chunk
