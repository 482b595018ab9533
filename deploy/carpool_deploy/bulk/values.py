"""JSON in which a number keeps its spelling, so that an id such as 1.10 comes out as it went in."""

import base64
import json
from typing import Any

import simplejson
from simplejson import RawJSON

from carpool.jobs.encoding import escape_json_line

DECODER = json.JSONDecoder(parse_float=RawJSON)
"""Keeps each fraction as its text. A `Decimal` would turn 0.0000001 into 1E-7."""


def dumps(value: Any) -> str:
    """One line of strict JSON, for any value that JSON or Parquet can hold."""
    return escape_json_line(_STRICT_ENCODER.encode(value))


def with_floats(value: Any) -> Any:
    """A value from `DECODER` as a model or Parquet takes it, with its fractions as floats."""
    if isinstance(value, RawJSON | list | dict):
        return json.loads(simplejson.dumps(value, allow_nan=True))
    return value


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | int | float | RawJSON | bytes | dict | list | tuple):
        return dumps(value)
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def _json_form(value: Any) -> Any:
    """What is written for a value of a type that JSON lacks."""
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    return as_text(value)


# With no encoding and no decimals, the encoder hands bytes and Parquet's decimals to `default`.
_STRICT_ENCODER = simplejson.JSONEncoder(
    ensure_ascii=False,
    ignore_nan=True,
    encoding=None,  # type: ignore[arg-type]
    use_decimal=False,
    default=_json_form,
)
