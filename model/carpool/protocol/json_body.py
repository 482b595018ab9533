"""Parses a JSON body, once its depth and its number of values are known to be within limits."""

import codecs
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from pydantic_core import from_json

from carpool.errors import BadRequest, TooBig
from carpool.jobs.encoding import charset_of, decode_text

_MAX_DEPTH = 64
# A parsed value takes twenty times the memory of its text, or more.
_MAX_VALUES = 4_000_000

_PIECE_BYTES = 256 * 1024
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def parse_json(body: bytes, charset: str | None) -> object:
    if charset_of(body, charset) == "utf-8":
        utf8 = body.removeprefix(codecs.BOM_UTF8)
    else:
        utf8 = decode_text(body, charset).encode(errors="backslashreplace")
    _check_limits(utf8)
    # This parser reads bytes. As a string, a body with one emoji takes four times its size.
    with suppress(ValueError):
        return from_json(utf8)
    # It refuses half a surrogate pair, however, which must fail only the input that has it.
    text = decode_text(body, charset)
    if not text or text.isspace():
        raise BadRequest('the body is empty; send {"inputs": "your prompt"}')
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None


def _check_limits(utf8: bytes) -> None:
    depth = num_values = 0
    for marks in _punctuation(utf8):
        changes = map(_DEPTH_CHANGE.__getitem__, marks.translate(None, b","))
        depths = list(accumulate(changes, initial=depth))
        if max(depths) > _MAX_DEPTH:
            raise BadRequest(f"the body is nested more than {_MAX_DEPTH} levels deep")
        num_values += marks.count(b"[") + marks.count(b"{") + marks.count(b",")
        if num_values > _MAX_VALUES:
            raise TooBig(f"the body has over {_MAX_VALUES} commas and brackets; send it in parts")
        depth = depths[-1]
        if depth < 0:  # The parser will stop at the bracket that closes nothing.
            return


def _punctuation(utf8: bytes) -> Iterator[bytes]:
    """The brackets and commas outside strings, in pieces so that other threads can run."""
    unfinished_escape, num_quotes = b"", 0
    for start in range(0, len(utf8), _PIECE_BYTES):
        piece = unfinished_escape + utf8[start : start + _PIECE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        unfinished_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(None, _NOT_PUNCTUATION).replace(b'""', b"").split(b'"')
        yield b"".join(parts[num_quotes % 2 :: 2])  # Every other part lies inside a string.
        num_quotes += len(parts) - 1
