"""Reads a JSON file an item at a time: the items of one array, or values one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from carpool_deploy.bulk.values import DECODER

_SPACE = re.compile(r"[\s\ufeff]*")


class _Cursor:
    def __init__(self, pieces: Iterator[str], longest: int) -> None:
        self._pieces, self._longest = pieces, longest
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            match = _SPACE.match(self._text, self._at)
            self._move_to(match.end() if match else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        if is_there := self.peek() == mark:
            self._at += 1
        return is_there

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                # A number may go on in the next piece.
                if len(self._text) - end > len("e+") or not self._read_more():
                    self._move_to(end)
                    return value
            except RecursionError:
                raise ValueError(f"line {self.line} is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                if len(self._text) - self._at > self._longest or not self._read_more():
                    raise ValueError(f"{error.msg} on line {line}") from None

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long item is not parsed over and over."""
        pieces, wanted = [], len(self._text) - self._at
        while wanted >= 0 and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._text, self._at = self._text[self._at :] + "".join(pieces), 0
        return bool(pieces)


def json_items(pieces: Iterator[str], longest: int) -> Iterator[tuple[int, Any]]:
    cursor = _Cursor(pieces, longest)
    is_array = cursor.take("[")
    while cursor.peek() and not (is_array and cursor.peek() == "]"):
        yield cursor.line, cursor.value()
        if is_array and not cursor.take(",") and cursor.peek() != "]":
            break
    if is_array and (not cursor.take("]") or cursor.peek()):
        raise ValueError(f"the array does not go on or end on line {cursor.line}")
