"""Cuts a JSON Lines or CSV body into records, each of which is a request of its own."""

import logging
from collections.abc import Iterator, Sequence

from carpool.errors import BadRequest, CarpoolError, TimedOut
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool.platform.units import MIB
from carpool.protocol.records import CsvRow, CsvSplitter, Line, LineSplitter
from carpool.protocol.wire import CSV, ParsedRequest, RawRequest, read_content_type
from carpool.settings import Settings

log = logging.getLogger(__name__)

_PIECE_BYTES = 64 * 1024
_MAX_IDLE_LINES = 10_000
_MAX_NAME_CHARS = 64
_INPUTS = "inputs"
_QUESTION_FIELDS = ("question", "context")
_PAIR_FIELDS = ("text", "text_pair")

Record = RawRequest | CarpoolError


class DataSetBody:
    """A reader of a body that may still be arriving."""

    def __init__(self, raw: RawRequest, settings: Settings) -> None:
        self._raw = raw
        self._task = settings.task
        media_type, charset = read_content_type(raw.content_type)
        max_chars = settings.max_body_mb * MIB
        self._lines = LineSplitter(charset, max_chars, "name its charset in Content-Type")
        self._rows = CsvSplitter(max_chars) if media_type == CSV else None
        self.awaits_bytes = False
        self._num_idle_lines = 0
        self._header: list[str] | None = None
        """`None` until the first row is read, and empty if that row was no header."""

    def records(self) -> Iterator[tuple[int, Record] | None]:
        """Yields each record with its line number, or `None` if the next one is not ready.

        That is so while bytes have yet to arrive, and now and then in a long run of lines that
        give no record, so that blank lines cannot keep the reading thread from other requests.
        """
        try:
            yield from self._read(self._raw)
        except Exception:  # A fault in reading must end this data set and no other request.
            log.exception("A data set could not be read")
            message = "the rest of the body could not be read; see the server's log"
            yield self._lines.next_number, CarpoolError(message)

    def _read(self, raw: RawRequest) -> Iterator[tuple[int, Record] | None]:
        for start in range(0, len(raw.body), _PIECE_BYTES):
            yield from self._records(raw.body[start : start + _PIECE_BYTES])
        try:
            while raw.more and (piece := raw.more()) != b"":
                self.awaits_bytes = piece is None
                if piece is None:
                    yield None
                else:
                    yield from self._records(piece)
        except TimedOut as stall:
            yield self._lines.next_number, stall
            return
        yield from self._records(b"")
        if self._rows:
            yield from self._from_rows(self._rows.finish())

    def _records(self, data: bytes) -> Iterator[tuple[int, Record] | None]:
        for line in self._lines.feed(data):
            self._num_idle_lines += 1
            for numbered in self._completed_by(line):
                self._num_idle_lines = 0
                yield numbered
            if self._num_idle_lines == _MAX_IDLE_LINES:
                self._num_idle_lines = 0
                yield None

    def _completed_by(self, line: Line) -> Iterator[tuple[int, Record]]:
        if self._rows:
            yield from self._from_rows(self._rows.feed(line))
        elif not line.is_blank:
            yield line.number, line.error or _json_record(line)

    def _from_rows(self, rows: Iterator[CsvRow]) -> Iterator[tuple[int, Record]]:
        for row in rows:
            if not row.cells and not row.error:
                continue
            if self._header is None:
                self._header = _header_in(row.cells)
                if self._header:
                    continue
            yield row.number, row.error or self._csv_record(row.cells)

    def _csv_record(self, cells: list[str]) -> Record:
        names = self._header or self._names_without_header(len(cells))
        if len(cells) != len(names):
            return BadRequest(f"the row has {len(cells)} cells; put a text with commas in quotes")
        item: object
        if _INPUTS in names:
            item = cells[names.index(_INPUTS)]
        else:
            fields = _QUESTION_FIELDS if self._header else names
            item = {name: cells[names.index(name)] for name in fields}
        # The row's bytes are kept because the read-ahead window is bounded by their size.
        body = ",".join(cells).encode(errors="backslashreplace")
        return ParsedRequest(body, CSV, value={"inputs": item})

    def _names_without_header(self, num_cells: int) -> Sequence[str]:
        if self._task == "question-answering":
            return _QUESTION_FIELDS
        if num_cells == len(_PAIR_FIELDS) and self._task not in GENERATED_TEXT_KEYS:
            return _PAIR_FIELDS
        return (_INPUTS,)


def _header_in(cells: list[str]) -> list[str]:
    """The columns' names, or none: a first row is a header only if it names the input."""
    spellings = [cell.strip()[:_MAX_NAME_CHARS] for cell in cells]  # The row may be long data.
    exact = set(spellings)
    # A name matches in any case, unless another column has exactly that name.
    names = [name if name.lower() in exact else name.lower() for name in spellings]
    return names if _INPUTS in names or set(_QUESTION_FIELDS) <= set(names) else []


def _json_record(line: Line) -> RawRequest:
    """A line is a whole body, or just one input as a JSON string."""
    body = line.text.encode(errors="backslashreplace")
    is_string = body.lstrip().startswith(b'"') and body.rstrip().endswith(b'"')
    return RawRequest(b'{"inputs": %b}' % body if is_string else body)
