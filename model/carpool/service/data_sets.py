"""Answers a body of many records, as JSON Lines or CSV, with one line for each."""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile

from carpool.errors import BadRequest, CarpoolError
from carpool.jobs.encoding import to_json
from carpool.jobs.job import Job
from carpool.protocol.data_set_body import DataSetBody, Record
from carpool.protocol.request import AnyRequest, Context, Refused, Request, request_ids
from carpool.protocol.wire import JSON_LINES, RawRequest, Reply
from carpool.service.read_ahead import Entry, ReadAhead


class DataSet:
    """A request of any size, of which only a window of records is open at a time."""

    jobs: Sequence[Job] = ()
    """The host has none to run, because the service takes them from `advance`."""

    def __init__(self, raw: RawRequest, context: Context, max_rows: int) -> None:
        self.request_id = next(request_ids)
        self._context = context
        num_lines = raw.body.count(b"\n") + raw.body.count(b"\r") + 1
        self.rows = max_rows if raw.more else min(max_rows, num_lines)
        self._records = DataSetBody(raw, context.settings).records()
        entries = (self._open(*numbered) if numbered else None for numbered in self._records)
        self.window = ReadAhead(entries, self.rows)
        self._unsent_lines: list[str] = []
        self._has_records = False

    def advance(self) -> Iterator[Sequence[Job]]:
        """Writes out the finished records at the front, and yields each new record's jobs."""
        self._write_finished()
        return self.window.fill()

    def abandon(self, error: CarpoolError) -> None:
        """Gives this error to every record that is still unread, so that the lines stay in step."""
        self._write_finished()
        for line_number, _ in filter(None, takewhile(bool, self._records)):
            self._write(line_number, Reply.refusal(error))
        self.window.close()

    def reply(self, jobs: Sequence[Job]) -> Reply:
        self._write_finished()
        done = self.window.done
        if done and not self._has_records:
            return Reply.refusal(BadRequest("the body has no records"))
        # Batch Transform takes no streams, and ends the last line itself.
        is_transform = os.environ.get("SAGEMAKER_BATCH") == "true"
        if is_transform and not done:
            return Reply(last=False)
        body, self._unsent_lines = "".join(self._unsent_lines), []
        return Reply(body.rstrip("\n") if is_transform else body, JSON_LINES, done)

    def _open(self, line_number: int, record: Record) -> Entry[tuple[int, AnyRequest]]:
        if isinstance(record, CarpoolError):
            self._context.on_error(record)
            return Entry((line_number, Refused(record, part_of=self.request_id)), (), 0)
        request = Request(record, self._context, part_of=self.request_id)
        return Entry((line_number, request), request.jobs, len(record.body))

    def _write_finished(self) -> None:
        for line_number, request in self.window.pop_finished():
            self._write(line_number, request.reply(request.jobs))

    def _write(self, line_number: int, reply: Reply) -> None:
        line = to_json(reply.error.as_json() | {"line": line_number}) if reply.error else reply.body
        self._unsent_lines.append(line + "\n")
        self._has_records = True
