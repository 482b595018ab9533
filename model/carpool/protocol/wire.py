"""What hosts hand in and get back: bodies as bytes, and their content types."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message

from carpool.errors import BadRequest, CarpoolError, Overloaded, TooBig, UnsupportedType, quote
from carpool.jobs.encoding import decode_text, to_json

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
EVENT_STREAM = "text/event-stream"

_DATA_SET_TYPES = (JSON_LINES, "application/jsonl", "application/x-ndjson", CSV)
_BINARY_TYPES = ("image/", "audio/", "application/x-image", "application/octet-stream")
_RETRY_AFTER_SECONDS = 1
_MAX_JSON_DEPTH = 64
_MAX_JSON_MARKS = 4_000_000


@dataclass(frozen=True)
class RawRequest:
    body: bytes
    content_type: str | None = None
    accept: str | None = None
    more: Callable[[], bytes | None] | None = None
    """For a data set still arriving: its next bytes, `None` for none yet, b"" at its end."""


@dataclass(frozen=True)
class Reply:
    """A whole reply, or the next part of one. The first part with a body sets the status."""

    body: str = ""
    content_type: str = JSON
    last: bool = True
    error: CarpoolError | None = None

    @classmethod
    def refusal(cls, error: CarpoolError) -> "Reply":
        return cls(to_json(error.as_json()), error=error)

    @property
    def status(self) -> int:
        return self.error.code if self.error else 200

    @property
    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": self.content_type}
        if isinstance(self.error, Overloaded):
            headers["Retry-After"] = str(_RETRY_AFTER_SECONDS)
        return headers


NOTHING_YET = Reply(last=False)


def frame(chunk: object, stream_type: str) -> str:
    line = to_json(chunk)
    return f"data: {line}\n\n" if stream_type == EVENT_STREAM else f"{line}\n"


def read_content_type(content_type: str | None) -> tuple[str, str | None]:
    """The media type and charset, if the type is one that Carpool reads."""
    header = Message()
    header["Content-Type"] = content_type or JSON
    media_type = _media_type(content_type)
    is_text = media_type in (JSON, "text/plain", *_DATA_SET_TYPES) or media_type.endswith("+json")
    if not is_text and not media_type.startswith(_BINARY_TYPES):
        raise UnsupportedType(
            f"Content-Type {quote(media_type)} is not supported; "
            "send application/json, application/jsonlines, text/csv, text/plain, image/* or audio/*"
        )
    return media_type, header.get_content_charset()


def is_data_set(content_type: str | None) -> bool:
    return _media_type(content_type) in _DATA_SET_TYPES


def _media_type(content_type: str | None) -> str:
    return (content_type or JSON).partition(";")[0].strip().lower()


def decode_body(raw: RawRequest) -> object:
    """The body as a JSON value. Plain text or a file becomes `{"inputs": it}`."""
    media_type, charset = read_content_type(raw.content_type)
    if media_type.startswith(_BINARY_TYPES):
        return {"inputs": raw.body}
    text = decode_text(raw.body, charset)
    if media_type == "text/plain":
        return {"inputs": text}
    if not text.strip():
        raise BadRequest('the body is empty; send {"inputs": "your prompt"}')
    # Each value needs one of these, and takes twenty times the memory once it is parsed.
    if sum(map(text.count, ",[{")) > _MAX_JSON_MARKS:
        raise TooBig(f"the body has over {_MAX_JSON_MARKS} commas and brackets; send it in parts")
    try:
        body = json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None
    _check_depth(body)
    return body


def _check_depth(body: object) -> None:
    level = [body]
    for _ in range(_MAX_JSON_DEPTH + 1):
        containers = [value for value in level if isinstance(value, list | dict)]
        if not containers:
            return
        level = [
            child
            for value in containers
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    raise _too_deep()


def _too_deep() -> BadRequest:
    return BadRequest(f"the body is nested more than {_MAX_JSON_DEPTH} levels deep")
