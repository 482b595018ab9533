"""Errors that carry their HTTP status and are safe to show to a caller."""

import json
from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_QUOTE = 60


class CarpoolError(Exception):
    """A fault described in one line. The base class is a fault of the server's."""

    code = 500

    def __init__(self, message: str) -> None:
        # DJL sends the message as the HTTP reason phrase, where a line break would be a header.
        if not message.isprintable():
            message = "".join(char if char.isprintable() else " " for char in message)
        super().__init__(" ".join(message.split()))

    def as_json(self) -> dict[str, object]:
        return {"error": str(self), "code": self.code}


class BadRequest(CarpoolError):
    """The caller must change the request."""

    code = 400


class Unauthorized(CarpoolError):
    code = 401


class Forbidden(CarpoolError):
    code = 403


class TimedOut(CarpoolError):
    code = 408


class TooBig(CarpoolError):
    code = 413


class UnsupportedType(CarpoolError):
    code = 415


class Overloaded(CarpoolError):
    code = 429
    retry_after = 0
    """Seconds, if the server said how long to wait."""


class Cancelled(CarpoolError):
    """The caller left. It is counted under nginx's status for that, and never sent."""

    code = 499


class Unavailable(CarpoolError):
    code = 503


class SetupError(CarpoolError):
    """The operator must change a setting, the model or the machine."""


def quote(value: object) -> str:
    """A caller's value as short ASCII text, fit for a message or a log."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    if isinstance(value, bytes):
        return "a file"
    text = json.dumps(value[:_LONGEST_QUOTE] if isinstance(value, str) else value, default=repr)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = get_close_matches(name[:_LONGEST_QUOTE].lower(), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not one of `known`."""
    match = nearest(name, known)
    return f"unknown {kind} {quote(name)}" + (f'; did you mean "{match}"?' if match else "")
