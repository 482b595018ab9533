"""Puts a host's own errors into the reply, whether or not it has begun."""

import json
from contextlib import aclosing
from dataclasses import replace

from carpool.errors import CarpoolError
from carpool.jobs.encoding import to_json
from carpool.protocol.dialects.openai import error_object
from carpool.protocol.wire import JSON, Reply, frame
from carpool_deploy.server.backend import Part, Parts


async def refusal(error: CarpoolError) -> Parts:
    yield Part.of(Reply.refusal(error))


async def with_errors(parts: Parts) -> Parts:
    """An error before the first part becomes the reply, and a later one its last line."""
    sent: Part | None = None
    async with aclosing(parts):
        try:
            async for sent in parts:
                yield sent
        except CarpoolError as error:
            if not sent:
                yield Part.of(Reply.refusal(error))
                return
            line = frame(error.as_json(), sent.headers.get("Content-Type", JSON)).encode()
            yield replace(sent, body=line if sent.body.endswith(b"\n") else b"\n" + line, last=True)


async def with_openai_errors(parts: Parts) -> Parts:
    """DJL's rolling mode writes errors flat, and OpenAI's client would drop their text."""
    async with aclosing(parts):
        async for part in parts:
            if part.status >= 400 and part.headers.get("Content-Type") == JSON:
                match json.loads(part.body):
                    case {"error": str() as message} | {"message": str() as message}:
                        body = to_json(error_object(message, part.status)).encode()
                        part = replace(part, body=body)
            yield part
