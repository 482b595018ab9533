"""Cuts a JSON Lines or CSV body into records, each of which is a request of its own."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from carpool.errors import BadRequest, CarpoolError, TimedOut
from carpool.jobs.encoding import to_json
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool.platform.units import MIB
from carpool.protocol.records import CsvRows, Line, Lines, Row
from carpool.protocol.wire import CSV, RawRequest, read_content_type
from carpool.settings import Settings

log = logging.getLogger(__name__)

_PIECE_BYTES = 64 * 1024
_QUESTION_FIELDS = ("question", "context")

Record = RawRequest | CarpoolError


class DataSetBody:
    """A reader of a body that may still be arriving."""

    def __init__(self, raw: RawRequest, settings: Settings) -> None:
        self._raw = raw
        self._task = settings.task
        media_type, charset = read_content_type(raw.content_type)
        longest = settings.max_body_mb * MIB
        self._lines = Lines(charset, longest, "name its charset in Content-Type")
        self._rows = CsvRows(longest) if media_type == CSV else None
        self._header: list[str] | None = None

    def records(self) -> Iterator[tuple[int, Record] | None]:
        """Yields each record with its line number, or `None` while bytes have yet to arrive."""
        try:
            yield from self._read(self._raw)
        except Exception:  # Reading happens inside a step, which every request shares.
            log.exception("A data set could not be read")
            message = "the rest of the body could not be read; see the server's log"
            yield self._lines.next_number, CarpoolError(message)

    def _read(self, raw: RawRequest) -> Iterator[tuple[int, Record] | None]:
        for start in range(0, len(raw.body), _PIECE_BYTES):
            yield from self._records(raw.body[start : start + _PIECE_BYTES])
        try:
            while raw.more and (piece := raw.more()) != b"":
                yield from [None] if piece is None else self._records(piece)
        except TimedOut as stall:
            yield self._lines.next_number, stall
            return
        yield from self._records(b"")
        if self._rows:
            yield from self._from_rows(self._rows.feed(None))

    def _records(self, data: bytes) -> Iterator[tuple[int, Record]]:
        for line in self._lines.feed(data):
            if self._rows:
                yield from self._from_rows(self._rows.feed(line))
            elif line.error or line.text.strip():
                yield line.number, line.error or _json_record(line)

    def _from_rows(self, rows: Iterator[Row]) -> Iterator[tuple[int, Record]]:
        for row in rows:
            if not row.cells and not row.error:
                continue
            if self._header is None:  # Only a row that names the input is a header.
                names = [cell.strip().lower() for cell in row.cells]
                is_header = "inputs" in names or {*_QUESTION_FIELDS} <= {*names}
                self._header = names if is_header else []
                if is_header:
                    continue
            yield row.number, row.error or self._csv_record(row.cells)

    def _csv_record(self, cells: list[str]) -> Record:
        task = self._task
        names = self._header or (_QUESTION_FIELDS if task == "question-answering" else ())
        is_pair = len(cells) == 2 and task not in GENERATED_TEXT_KEYS
        if len(cells) != len(names or [0]) and (names or not is_pair):
            return BadRequest(f"the row has {len(cells)} cells; put a text with commas in quotes")
        named = dict(zip(names, cells, strict=False))
        if named:
            item = named.get("inputs", {name: named.get(name) for name in _QUESTION_FIELDS})
        else:
            item = {"text": cells[0], "text_pair": cells[1]} if is_pair else cells[0]
        return RawRequest(to_json({"inputs": item}).encode())


def _json_record(line: Line) -> RawRequest:
    """A line is a whole body, or just one input as a JSON string."""
    record = RawRequest(line.text.encode())
    is_string = line.text.lstrip().startswith('"') and line.text.rstrip().endswith('"')
    return replace(record, body=b'{"inputs": %b}' % record.body) if is_string else record
