"""Puts the errors that chunks raise into the reply, whether or not it has begun."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from carpool.errors import CarpoolError
from carpool.jobs.encoding import to_json
from carpool.protocol.dialects.openai import OpenAiDialect
from carpool.protocol.wire import JSON, Reply, frame
from carpool_deploy.server.backend import Chunk, Chunks


async def with_errors(
    chunks: Chunks, write_refusal: Callable[[CarpoolError], Reply] = Reply.refusal
) -> Chunks:
    """An error before the first chunk becomes the reply, and a later one its last line."""
    sent: Chunk | None = None
    async with aclosing(chunks):
        try:
            async for sent in chunks:
                yield sent
        except CarpoolError as error:
            yield _last_line(sent, error) if sent else Chunk.of(write_refusal(error))


def with_openai_errors(chunks: Chunks) -> Chunks:
    """Gives every refusal OpenAI's shape, because its clients drop the text of any other."""
    return with_errors(_raising_refusals(chunks), _openai_refusal)


async def _raising_refusals(chunks: Chunks) -> Chunks:
    """A backend does not know the route, so its refusal may be in the flat shape."""
    async with aclosing(chunks):
        first = await anext(chunks)
        if first.error:
            raise first.error
        yield first
        async for chunk in chunks:
            yield chunk


def _openai_refusal(error: CarpoolError) -> Reply:
    return Reply(to_json(OpenAiDialect.error(error)), error=error)


def _last_line(sent: Chunk, error: CarpoolError) -> Chunk:
    line = frame(error.as_json(), sent.headers.get("Content-Type", JSON)).encode()
    if not sent.body.endswith(b"\n"):
        line = b"\n" + line
    return replace(sent, body=line, last=True)
