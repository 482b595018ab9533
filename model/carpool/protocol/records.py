"""Cuts bytes into lines and CSV rows as they arrive. A bad record spoils no other."""

import codecs
import csv
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from carpool.errors import BadRequest, CarpoolError, TooBig
from carpool.machine import MIB
from carpool.protocol.wire import check_charset

_LINE_END = re.compile(r"\r\n|\r|\n")
_UNDECODED = "\udfff"  # No valid text decodes to half a surrogate pair.
_MOST_LINES_PER_ROW = 100_000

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
        if self._decoder:
            return self._decoder.decode(data, final=not data)
        self._head += data
        if data and len(self._head) < len(codecs.BOM_UTF32):
            return ""
        self._charset = sniffed_charset(self._head) or self._charset or "utf-8"
        self._decoder = codecs.getincrementaldecoder(self._charset)("carpool-mark")
        return self._decoder.decode(self._head, final=not data)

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


def sniffed_charset(head: bytes) -> str | None:
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if head.startswith(codecs.BOM_UTF16_LE) or head[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if head.startswith((codecs.BOM_UTF16_BE, b"\0")) else None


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
