"""Puts a stream's lines together again, and tells its end from a cut."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from carpool.errors import CarpoolError, Unavailable
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool_deploy.client.transports import error_from


def lines(parts: Iterable[bytes]) -> Iterator[bytes]:
    """A part may end anywhere, even inside a character."""
    pending = bytearray()
    for part in parts:
        pending += part
        if b"\n" in part:
            *whole, pending = pending.split(b"\n")
            yield from map(bytes, whole)
    yield bytes(pending)


def chunks(parts: Iterable[bytes], answers: list[int]) -> Iterator[dict[str, Any]]:
    """`answers` has the number that each input is owed. A stream has no end mark but theirs."""
    num_uncomputed_tokens = Counter(dict(enumerate(answers)))
    for line in lines(parts):
        if not (text := line.removeprefix(b"data:").strip()):
            continue
        try:
            chunk = json.loads(text)
        except (ValueError, RecursionError):
            raise Unavailable("the stream was cut off inside a line") from None
        match chunk:
            case {"index": int(index), "error": _}:
                num_uncomputed_tokens[index] = 0
            case {"index": int(index)}:
                num_uncomputed_tokens[index] -= any(
                    chunk.get(key) is not None for key in GENERATED_TEXT_KEYS.values()
                )
            case {"code": int(status)}:
                raise error_from(status, text)
            case _:
                raise CarpoolError("the server's stream is not in Carpool's form")
        yield chunk
    if unfinished := len(+num_uncomputed_tokens):
        raise Unavailable(f"the stream was cut off with {unfinished} of {len(answers)} inputs open")
