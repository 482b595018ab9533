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


def chunks(parts: Iterable[bytes], num_answers: list[int]) -> Iterator[dict[str, Any]]:
    """A stream has no end mark, so it is whole once each input has had its `num_answers`."""
    unfinished = Counter(dict(enumerate(num_answers)))
    for line in lines(parts):
        if not (text := line.removeprefix(b"data:").strip()):
            continue
        try:
            chunk = json.loads(text)
        except (ValueError, RecursionError):
            raise Unavailable("the stream was cut off inside a line") from None
        match chunk:
            case {"index": int(index), "error": _}:
                unfinished[index] = 0
            case {"index": int(index)}:
                if any(chunk.get(key) is not None for key in GENERATED_TEXT_KEYS.values()):
                    unfinished[index] -= 1
            case {"code": int(status)}:
                raise error_from(status, text)
            case _:
                raise CarpoolError("the server's stream is not in Carpool's form")
        yield chunk
    if num_open := sum(1 for count in unfinished.values() if count > 0):
        raise Unavailable(
            f"the stream was cut off with {num_open} of {len(num_answers)} inputs open"
        )
