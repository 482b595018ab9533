"""How text and files are written in requests and results, for dialects and tasks alike."""

import base64
import binascii
import codecs
import json
from contextlib import suppress

from carpool.errors import BadRequest, UnsupportedType, quote

# Python offers these as charsets. No file is saved in them, and some take quadratic time.
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")

# `json.detect_encoding` gives these names to text that begins with a byte-order mark.
_MARKED_CHARSETS = ("utf-8-sig", "utf-16", "utf-32")
_WIDE_CHARSETS = ("utf-16", "utf-32")

# Clients split streams on these as well as on "\n".
_LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def to_json(value: object) -> str:
    """Strict JSON on one line that can always be written as UTF-8."""
    text = _ENCODER.encode(value)
    return text if text.isascii() else escape_json_line(text)


def escape_json_line(text: str) -> str:
    """Escapes Unicode's line breaks, and the lone surrogates that UTF-8 cannot hold."""
    if text.isascii():
        return text
    for line_break, escaped in _LINE_BREAKS.items():
        text = text.replace(line_break, escaped)
    return text.encode(errors="backslashreplace").decode()


def check_charset(charset: str) -> None:
    with suppress(LookupError, ValueError):
        b"0".decode(charset, "ignore")  # This raises for a codec that is not for text, such as zip.
        if codecs.lookup(charset).name not in _NOT_CHARSETS:
            return
    raise UnsupportedType(f"charset {quote(charset)} is not supported; use utf-8")


def charset_of(data: bytes, stated: str | None) -> str:
    """The charset to decode with: the stated one, unless the first four bytes rule it out."""
    detected = json.detect_encoding(data[:4])
    # Editors add a byte-order mark, and whoever states the charset rarely knows of it.
    if not stated or detected in _MARKED_CHARSETS:
        return detected.removesuffix("-sig")
    check_charset(stated)
    name = codecs.lookup(stated).name
    if name in _WIDE_CHARSETS:  # These names leave the byte order open.
        return f"{name}-be" if detected.endswith("-be") else f"{name}-le"
    is_really_wide = detected != "utf-8" and data[:4].count(0) > 1
    return detected if is_really_wide and not name.startswith(_WIDE_CHARSETS) else name


def decode_text(body: bytes, charset: str | None = None) -> str:
    charset = charset_of(body, charset or "utf-8")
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
