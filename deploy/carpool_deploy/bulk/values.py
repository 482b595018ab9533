"""JSON in which a number keeps its spelling, so that an id such as 1.10 comes out as it went in."""

import base64
import json
import math
from typing import Any, Self

from carpool.jobs.encoding import to_json


class Spelled(float):
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.text,)


DECODER = json.JSONDecoder(parse_float=Spelled)


def dumps(value: Any) -> str:
    match value:
        case Spelled():
            return value.text
        case dict():
            return "{" + ", ".join(f"{to_json(str(k))}: {dumps(v)}" for k, v in value.items()) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(dumps, value)) + "]"
        case float() if not math.isfinite(value):
            return "null"
        case bytes():
            return dumps({"b64": base64.b64encode(value).decode()})
        case None | bool() | int() | float() | str():
            return to_json(value)
    return to_json(as_text(value))


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | int | float | bytes | dict | list | tuple):
        return dumps(value)
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
