"""A body of many records, as JSON Lines or CSV, answered with one line for each."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from carpool.errors import BadRequest, CarpoolError, TimedOut
from carpool.jobs import Job
from carpool.machine import MIB
from carpool.protocol.records import CsvRows, Line, Lines, Row
from carpool.protocol.request import Context, Request, callers
from carpool.protocol.wire import CSV, JSON_LINES, RawRequest, Reply, read_content_type, to_json
from carpool.task_names import GENERATED_TEXT_KEYS

log = logging.getLogger(__name__)

_PIECE_BYTES = 64 * 1024
_WINDOW_BYTES = 32 * MIB
_AHEAD = 16  # Windows that may finish behind one slow record
_QUESTION_FIELDS = ("question", "context")

Record = RawRequest | CarpoolError


class DataSet:
    """Only a window of records is read at a time, so the body may be of any size."""

    jobs: Sequence[Job] = ()
    """None for the host to run: the service takes them from `advance`."""

    def __init__(self, raw: RawRequest, context: Context, window: int) -> None:
        self.caller = next(callers)
        self._context = context
        lines = raw.body.count(b"\n") + raw.body.count(b"\r") + 1
        self.rows = window if raw.more else min(window, lines)
        media_type, charset = read_content_type(raw.content_type)
        longest = context.settings.max_body_mb * MIB
        self._lines = Lines(charset, longest, "name its charset in Content-Type")
        self._rows = CsvRows(longest) if media_type == CSV else None
        self._header: list[str] | None = None
        self._source = self._read(raw)
        self._is_read = False
        self._window: deque[tuple[int, int, Request | CarpoolError]] = deque()
        self._answered: list[str] = []
        self._count = 0

    @property
    def done(self) -> bool:
        return self._is_read and not self._window

    @property
    def open_jobs(self) -> list[Job]:
        requests = (entry for _, _, entry in self._window if isinstance(entry, Request))
        return [job for request in requests for job in request.jobs if not job.done]

    @property
    def room(self) -> int:
        return max(0, self.rows - len(self.open_jobs))

    def advance(self) -> list[list[Job]]:
        """Writes out the finished records at the front, and returns each new record's jobs."""
        self._collect()
        fresh: list[list[Job]] = []
        if (room := self.room) < self.rows // 4:  # In bursts, so that there are lengths to group.
            return fresh
        held = sum(size for _, size, _ in self._window)
        while room > 0 and held < _WINDOW_BYTES and len(self._window) < _AHEAD * self.rows:
            if not (item := self._next()):
                break
            number, record = item
            entry, size = self._open(record), len(getattr(record, "body", b""))
            self._window.append((number, size, entry))
            jobs = entry.jobs if isinstance(entry, Request) else []
            fresh += [jobs] if jobs else []
            room, held = room - len(jobs), held + size
        return fresh

    def abandon(self, error: CarpoolError) -> None:
        """Every record that is still unread gets this error, so that the lines stay in step."""
        self._collect()
        while item := self._next():
            self._write(item[0], Reply.refusal(error))

    def reply(self, jobs: Sequence[Job]) -> Reply:
        self._collect()
        if self.done and not self._count:
            return Reply.refusal(BadRequest("the body has no records"))
        # Batch Transform takes no streams, and ends the last line itself.
        is_transform = os.environ.get("SAGEMAKER_BATCH") == "true"
        if is_transform and not self.done:
            return Reply(last=False)
        body, self._answered = "".join(self._answered), []
        return Reply(body.rstrip("\n") if is_transform else body, JSON_LINES, self.done)

    def _next(self) -> tuple[int, Record] | None:
        try:
            return next(self._source)
        except StopIteration:
            self._is_read = True
            return None
        except Exception:  # Reading happens inside a step, which every caller shares.
            log.exception("A data set could not be read")
            message = "the rest of the body could not be read; see the server's log"
            return self._lines.next_number, CarpoolError(message)

    def _open(self, record: Record) -> Request | CarpoolError:
        if isinstance(record, CarpoolError):
            self._context.on_error(record)
            return record
        return Request(record, self._context, part_of=self.caller)

    def _collect(self) -> None:
        while self._window:
            number, _, entry = self._window[0]
            reply = entry.reply(entry.jobs) if isinstance(entry, Request) else Reply.refusal(entry)
            if not reply.last:
                return
            self._window.popleft()
            self._write(number, reply)

    def _write(self, number: int, reply: Reply) -> None:
        line = to_json(reply.error.as_json() | {"line": number}) if reply.error else reply.body
        self._answered.append(line + "\n")
        self._count += 1

    def _read(self, raw: RawRequest) -> Iterator[tuple[int, Record] | None]:
        """Yields `None` while the next bytes have yet to arrive."""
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
        task = self._context.settings.task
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
