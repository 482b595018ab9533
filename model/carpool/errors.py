"""Errors that carry their HTTP status and are safe to show to a caller."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

log = logging.getLogger(__name__)

_LONGEST_QUOTE = 60
_LONGEST_CAUSE = 300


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
    """The API key is missing or wrong."""

    code = 401


class Forbidden(CarpoolError):
    """The request came from somewhere that may not call this server."""

    code = 403


class TimedOut(CarpoolError):
    """The caller took too long to send its request."""

    code = 408


class TooBig(CarpoolError):
    """The request passes a limit, and would on an idle server too."""

    code = 413


class UnsupportedType(CarpoolError):
    """The body has a media type or charset that cannot be read."""

    code = 415


class Overloaded(CarpoolError):
    """The server is full for now, and the same request may succeed later."""

    code = 429
    retry_after = 0
    """Seconds, if the server said how long to wait."""


class Cancelled(CarpoolError):
    """The caller left. It is counted under nginx's status for that, and never sent."""

    code = 499


class Unavailable(CarpoolError):
    """The server is starting, stopping or broken."""

    code = 503


class SetupError(CarpoolError):
    """The operator must change a setting, the model or the machine."""


class Mismatch(Exception):
    """A fast path has failed its self-check. The message says how."""

    @classmethod
    def unless(cls, is_right: bool, message: str) -> None:
        if not is_right:
            raise cls(message)


class NotApplicable(Exception):
    """A fast path does not suit this model or machine. The message says why."""


@dataclass(frozen=True)
class Fault:
    """Why an engine cannot serve. A host exits on a final one, so that it is replaced."""

    reason: str
    is_final: bool = False


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE] or type(error).__name__


@contextmanager
def as_setup_error(what: str, describe: Callable[[Exception], str] = first_line) -> Iterator[None]:
    """Turns whatever a library raises into a `SetupError` of one line."""
    try:
        yield
    except CarpoolError:
        raise
    except Exception as error:
        log.debug(what, exc_info=True)
        raise SetupError(f"{what}: {describe(error)}") from error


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
