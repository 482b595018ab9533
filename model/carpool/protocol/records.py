"""Cuts bytes into lines and CSV rows as they arrive. A bad record spoils no other.

Both splitters are fed and do not read, because an upload may pause in the middle of a record.
"""

import codecs
import csv
import io
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from carpool.errors import BadRequest, CarpoolError, TooBig
from carpool.jobs.encoding import charset_of, check_charset
from carpool.platform.units import MIB

_UNDECODED = "\udfff"  # No valid text decodes to half a surrogate pair.
_MARK_UNDECODED = "carpool-mark-undecoded"
_MAX_LINES_PER_ROW = 100_000
_MAX_DELIMITERS_PER_ROW = 1_000_000

# Python's own handlers do not serve: "replace" writes a character that valid text may hold, and
# "surrogateescape" raises on damaged UTF-16.
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, getattr(error, "end", 0)))


class Line(NamedTuple):
    """One line of text, with its number from 1."""

    number: int
    text: str
    error: CarpoolError | None = None
    ending: str = "\n"

    @property
    def is_blank(self) -> bool:
        return not self.error and (not self.text or self.text.isspace())


class CsvRow(NamedTuple):
    """One row of a CSV, with the number of its first line."""

    number: int
    cells: list[str]
    error: CarpoolError | None = None


class LineSplitter:
    """An incremental reader of lines. One that is too long or cannot be decoded has an error."""

    def __init__(self, charset: str | None, max_chars: int, hint: str) -> None:
        """`hint` tells the user how to name another charset."""
        check_charset(charset or "utf-8")
        self._charset = charset
        self._max_chars = max_chars
        self._hint = hint
        self._head = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._newlines = io.IncrementalNewlineDecoder(None, translate=False)
        self._pieces: list[str] = []
        self._num_chars = 0
        self.next_number = 1

    def feed(self, data: bytes) -> Iterator[Line]:
        """Yields the lines that `data` completes. Empty `data` is the end."""
        is_final = not data
        text = self._newlines.decode(self._decode(data, is_final), is_final)
        for piece in io.StringIO(text, newline=""):
            content = piece.rstrip("\r\n")
            self._num_chars += len(content)
            if self._num_chars <= self._max_chars:
                self._pieces.append(content)
            if ending := piece[len(content) :]:
                yield self._finish_line(ending)
        if is_final and self._num_chars:
            yield self._finish_line("")

    def _decode(self, data: bytes, is_final: bool) -> str:
        if not self._decoder:
            data = self._head = self._head + data
            if not is_final and len(data) < len(codecs.BOM_UTF32):
                return ""
            self._charset = charset_of(data, self._charset)
            self._decoder = codecs.getincrementaldecoder(self._charset)(_MARK_UNDECODED)
        state = self._decoder.getstate()
        try:
            return self._decoder.decode(data, is_final)
        except UnicodeError:  # The ISO 2022 decoders refuse to hold a long, unfinished escape.
            self._decoder.setstate(state)
            return self._decoder.decode(data, final=True)

    def _finish_line(self, ending: str) -> Line:
        # Joined files have a byte-order mark at the start of each.
        text = "".join(self._pieces).removeprefix("\ufeff")
        error: CarpoolError | None = None
        if self._num_chars > self._max_chars:
            text, error = "", TooBig(f"the line is over {self._max_chars // MIB} MiB (max_body_mb)")
        elif _UNDECODED in text:
            text = text.replace(_UNDECODED, "\ufffd")
            error = BadRequest(f"the line is not valid {self._charset}; {self._hint}")
        line = Line(self.next_number, text, error, ending)
        self._pieces, self._num_chars = [], 0
        self.next_number += 1
        return line


class _Quotes(Enum):
    """The state of a row's quotes at the end of a line."""

    CLOSED = auto()
    OPEN = auto()
    MISPLACED = auto()


class CsvSplitter:
    """An incremental reader of CSV rows. If a quote never closes, only its first line is bad.

    What a line does to an open quote does not depend on where that quote opened. Each line is
    therefore examined a fixed number of times, however many rows are given up before it.
    """

    def __init__(self, max_chars: int, delimiter: str = ",") -> None:
        csv.field_size_limit(max(csv.field_size_limit(), max_chars + len("\r\n")))
        self._max_chars = max_chars
        self._delimiter = delimiter
        self._held: deque[Line] = deque()
        """The first of these lines opens a quote, and each of the others leaves one open."""
        self._num_chars = 0
        self._num_delimiters = 0

    def feed(self, line: Line) -> Iterator[CsvRow]:
        """Yields the rows that `line` completes."""
        if line.text.count(self._delimiter) > _MAX_DELIMITERS_PER_ROW:
            error = TooBig(f"the line has over {_MAX_DELIMITERS_PER_ROW} delimiters")
            line = line._replace(text="", error=error)
        while self._held and not self._has_room_for(line):
            yield from self._give_up_open_row()
        if self._held:
            quotes = self._quotes_after('"' + line.text)
            if quotes is not _Quotes.MISPLACED:
                self._hold(line)
                if quotes is _Quotes.CLOSED:
                    yield self._row([self._release() for _ in range(len(self._held))])
                return
            yield from self.finish()
        if row := self._row_alone(line):
            yield row
        else:
            self._hold(line)

    def finish(self) -> Iterator[CsvRow]:
        """Yields the rows that were waiting for a quote to close."""
        while self._held:
            yield from self._give_up_open_row()

    def _give_up_open_row(self) -> Iterator[CsvRow]:
        """Makes a row of the first held line, and of each next one until another opens a quote."""
        first = self._release()
        error = first.error
        if self._quotes_after(first.text, skips_spaces=False) is _Quotes.OPEN:
            error = BadRequest("a quote opens in this row and does not close")
        yield CsvRow(first.number, self._cells([first.text]), error)
        while self._held and (row := self._row_alone(self._held[0])):
            self._release()
            yield row

    def _row_alone(self, line: Line) -> CsvRow | None:
        """The row that begins with this line, or `None` if the line leaves a quote open."""
        if '"' not in line.text:
            cells = line.text.split(self._delimiter) if line.text else []
            return CsvRow(line.number, cells, line.error)
        match self._quotes_after(line.text):
            case _Quotes.CLOSED:
                return self._row([line])
            case _Quotes.MISPLACED:
                return CsvRow(line.number, self._cells([line.text]), line.error)
        return None

    def _row(self, lines: list[Line]) -> CsvRow:
        texts = [line.text + line.ending for line in lines[:-1]] + [lines[-1].text]
        cells = self._cells(texts)
        # Spaces may stand before an opening quote. Otherwise they are a part of the text.
        if any(' "' in text for text in texts):
            unspaced = self._cells(texts, skips_spaces=True)
            if [cell.lstrip(" ") for cell in unspaced] != [cell.lstrip(" ") for cell in cells]:
                cells = unspaced
        error = next((line.error for line in lines if line.error), None)
        return CsvRow(lines[0].number, cells, error)

    def _cells(self, texts: list[str], skips_spaces: bool = False) -> list[str]:
        return next(csv.reader(texts, delimiter=self._delimiter, skipinitialspace=skips_spaces))

    def _quotes_after(self, text: str, skips_spaces: bool = True) -> _Quotes:
        # The reader goes on to the second line, which closes the quote, only if one is open.
        reader = csv.reader(
            [text, '"'], delimiter=self._delimiter, skipinitialspace=skips_spaces, strict=True
        )
        try:
            next(reader)
        except csv.Error:
            return _Quotes.MISPLACED
        return _Quotes.CLOSED if reader.line_num == 1 else _Quotes.OPEN

    def _has_room_for(self, line: Line) -> bool:
        return (
            len(self._held) < _MAX_LINES_PER_ROW
            and self._num_chars + len(line.text) <= self._max_chars
            and self._num_delimiters + line.text.count(self._delimiter) <= _MAX_DELIMITERS_PER_ROW
        )

    def _hold(self, line: Line) -> None:
        self._held.append(line)
        self._num_chars += len(line.text) + len(line.ending)
        self._num_delimiters += line.text.count(self._delimiter)

    def _release(self) -> Line:
        line = self._held.popleft()
        self._num_chars -= len(line.text) + len(line.ending)
        self._num_delimiters -= line.text.count(self._delimiter)
        return line
