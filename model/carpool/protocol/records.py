"""Cuts bytes into lines and CSV rows as they arrive. A bad record spoils no other."""

import codecs
import csv
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from carpool.errors import BadRequest, CarpoolError, TooBig
from carpool.jobs.encoding import check_charset
from carpool.platform.units import MIB

_LINE_END = re.compile(r"\r\n|\r|\n")
_UNDECODED = "\udfff"  # No valid text decodes to half a surrogate pair.
_MOST_LINES_PER_ROW = 100_000
_MARKS = {  # UTF-32's first, since it begins as UTF-16's does.
    "\ufeff".encode(charset): charset
    for charset in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
}

codecs.register_error("carpool-mark", lambda error: (_UNDECODED, getattr(error, "end", 0)))


class Line(NamedTuple):
    number: int
    text: str
    error: CarpoolError | None = None
    ending: str = "\n"


class Row(NamedTuple):
    number: int
    cells: list[str]
    error: CarpoolError | None = None


class Lines:
    def __init__(self, charset: str | None, longest: int, hint: str) -> None:
        """`hint` says how to name another charset."""
        check_charset(charset or "utf-8")
        self._charset, self._longest, self._hint = charset, longest, hint
        self._decoder: codecs.IncrementalDecoder | None = None
        self._head = b""
        self._held = ""
        self._pieces: list[str] = []
        self._length = self._number = 0

    @property
    def next_number(self) -> int:
        return self._number + 1

    def feed(self, data: bytes) -> Iterator[Line]:
        """Empty `data` is the end."""
        text = self._held + self._decode(data)
        self._held = "\r" if data and text.endswith("\r") else ""  # "\n" may be next.
        start, text = 0, text.removesuffix(self._held)
        for match in _LINE_END.finditer(text):
            yield self._finish(text[start : match.start()], match[0])
            start = match.end()
        self._add(text[start:])
        if not data and ((last := self._finish("", "")).text or last.error):
            yield last

    def _decode(self, data: bytes) -> str:
        is_final = not data
        if not self._decoder:
            data = self._head = self._head + data
            if not is_final and len(data) < len(codecs.BOM_UTF32):
                return ""
            self._charset = charset_of(data, self._charset)
            self._decoder = codecs.getincrementaldecoder(self._charset)("carpool-mark")
        try:
            return self._decoder.decode(data, is_final)
        except UnicodeError:  # A few decoders raise without asking the error handler.
            self._decoder.reset()
            return _UNDECODED

    def _add(self, text: str) -> None:
        self._length += len(text)
        if self._length <= self._longest:
            self._pieces.append(text)

    def _finish(self, last: str, ending: str) -> Line:
        self._add(last)
        # Joined files have a byte-order mark at the start of each.
        text = "".join(self._pieces).removeprefix("\ufeff")
        error: CarpoolError | None = None
        if self._length > self._longest:
            text, error = "", TooBig(f"the line is over {self._longest // MIB} MiB (max_body_mb)")
        elif _UNDECODED in text:
            text = text.replace(_UNDECODED, "\ufffd")
            error = BadRequest(f"the line is not valid {self._charset}; {self._hint}")
        self._pieces, self._length, self._number = [], 0, self._number + 1
        return Line(self._number, text, error, ending)


def charset_of(head: bytes, stated: str | None) -> str:
    """The first bytes outrank what was stated. With no sign of the byte order, it is Windows'."""
    for mark, charset in _MARKS.items():
        if head.startswith(mark):
            return charset
    name = codecs.lookup(stated or "utf-8").name
    if name in ("utf-16", "utf-32"):
        return f"{name}-be" if head.startswith(b"\0") else f"{name}-le"
    if b"\0" in head[:2] and not name.startswith(("utf-16", "utf-32")):
        return "utf-16-be" if head.startswith(b"\0") else "utf-16-le"
    return stated or name


class CsvRows:
    """A quoted cell may span lines. If it never closes, only its first line is lost."""

    def __init__(self, longest: int, delimiter: str = ",") -> None:
        csv.field_size_limit(max(csv.field_size_limit(), longest))
        self._longest, self._delimiter = longest, delimiter
        self._open: list[Line] = []
        self._length = 0

    def feed(self, line: Line | None) -> Iterator[Row]:
        """`None` is the end."""
        waiting = deque([line])
        while waiting:
            if current := waiting.popleft():
                self._open.append(current)
                self._length += len(current.text)
            if not self._open:
                continue
            try:
                cells = self._cells(is_end=not current)
                if cells is None:
                    continue
                lines, error = self._open, next((e.error for e in self._open if e.error), None)
            except csv.Error:
                lines, rest = self._open[:1], self._open[1:] + ([] if current else [None])
                waiting.extendleft(reversed(rest))
                cells = next(csv.reader([lines[0].text], delimiter=self._delimiter))
                error = BadRequest("a quote opens in this row and does not close")
            self._open, self._length = [], 0
            yield Row(lines[0].number, cells, error)

    def _cells(self, is_end: bool) -> list[str] | None:
        """`None` while a quote is open."""
        lines = self._open
        if is_end or self._length > self._longest or len(lines) > _MOST_LINES_PER_ROW:
            raise csv.Error
        if len(lines) > 1 and '"' not in lines[-1].text.replace('""', ""):
            return None
        texts = [line.text + line.ending for line in lines]
        try:
            return next(csv.reader(texts, delimiter=self._delimiter, strict=True), [])
        except csv.Error as error:
            if "unexpected end" in str(error):
                return None
            if len(lines) > 1:
                raise
            return next(csv.reader([lines[0].text], delimiter=self._delimiter))
