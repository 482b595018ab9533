"""Reads a JSON file an item at a time: the items of one array, or values one after another.

The standard decoder parses each item. ijson would refuse the NaN that `json.dump` writes, and
would turn half a surrogate pair into "?" without a word.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from carpool_deploy.bulk.values import DECODER

_SPACE = re.compile(r"[\s\ufeff]*")


class JsonItem(NamedTuple):
    """One value of a JSON file, with the line where it starts and its text."""

    line: int
    value: Any
    text: str


def json_items(pieces: Iterator[str], max_chars: int) -> Iterator[JsonItem]:
    cursor = _Cursor(pieces, max_chars)
    if not cursor.take("["):
        while cursor.peek():
            yield cursor.item()
        return
    while cursor.peek() not in ("]", ""):
        yield cursor.item()
        if not cursor.take(","):
            break
    if not cursor.take("]") or cursor.peek():
        raise ValueError(f"the array does not go on or end on line {cursor.line}")


class _Cursor:
    """A position in a text that arrives in pieces."""

    def __init__(self, pieces: Iterator[str], max_chars: int) -> None:
        self._pieces = pieces
        self._max_chars = max_chars
        self._text = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._move_to(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, mark: str) -> bool:
        if is_there := self.peek() == mark:
            self._position += 1
        return is_there

    def item(self) -> JsonItem:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
                # A number may go on in the next piece.
                if len(self._text) - end > len("e+") or not self._read_more():
                    item = JsonItem(self.line, value, self._text[self._position : end])
                    self._move_to(end)
                    return item
            except RecursionError:
                raise ValueError(f"line {self.line} is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._position, error.pos)
                if len(self._text) - self._position > self._max_chars or not self._read_more():
                    raise ValueError(f"{error.msg} on line {line}") from None

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long item is not parsed over and over."""
        pieces, num_wanted = [], len(self._text) - self._position
        while num_wanted >= 0 and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            num_wanted -= len(piece)
        if pieces:
            self._text = self._text[self._position :] + "".join(pieces)
            self._position = 0
        return bool(pieces)
