"""How text and files are written in requests and results, for dialects and tasks alike."""

import base64
import binascii
import codecs
import json
from contextlib import suppress

from carpool.errors import BadRequest, UnsupportedType, quote

# Python offers these as charsets. No file is saved in them, and some take quadratic time.
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")

# Clients split streams on these as well as on "\n".
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


def to_json(value: object) -> str:
    """Strict JSON on one line that can always be written as UTF-8."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    if text.isascii():
        return text
    return text.translate(_LINE_BREAKS).encode(errors="backslashreplace").decode()


def check_charset(charset: str) -> None:
    with suppress(LookupError, ValueError):
        "".encode(charset), b"0".decode(charset, "ignore")
        if codecs.lookup(charset).name not in _NOT_CHARSETS:
            return
    raise UnsupportedType(f"charset {quote(charset)} is not supported; use utf-8")


def decode_text(body: bytes, charset: str | None = None) -> str:
    # A byte-order mark outranks the header: editors add one, and senders rarely know.
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        charset = "utf-16"
    elif body.startswith(codecs.BOM_UTF8) or not charset:
        charset = "utf-8"
    check_charset(charset)
    try:
        return body.decode(charset).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise BadRequest(
            f"the body is not valid {charset} at byte {error.start}; "
            "name its charset in Content-Type"
        ) from None


def as_bytes(item: object) -> bytes | None:
    """The content of `{"b64": ...}` or of a raw body. `None` for anything else."""
    match item:
        case bytes():
            return item
        case {"b64": str() as encoded, **others} if not others:
            try:
                return base64.b64decode("".join(encoded.split()), validate=True)
            except (binascii.Error, ValueError) as error:
                raise BadRequest(f"b64 is not valid base64: {error}") from None
    return None
