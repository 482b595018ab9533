"""Reads a long input only as far ahead as it takes to keep the batch full."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from carpool.jobs.job import Job
from carpool.platform.units import MIB

WINDOW_BATCHES = 8
"""The batches in a window. With this many, there are rows of like length to group."""

_MAX_HELD_BYTES = 32 * MIB
# This many windows may finish behind one slow record, so that it does not leave the batch empty.
_MAX_HELD_WINDOWS = 16

Value = TypeVar("Value")


@dataclass(frozen=True)
class Entry(Generic[Value]):
    """One record in the window. Its `value` comes back out once all its jobs are done."""

    value: Value
    jobs: Sequence[Job]
    size_bytes: int


class ReadAhead(Generic[Value]):
    """A sliding window over a source of records, which leave it in the order they came.

    The source yields `None` when its next record has yet to arrive.
    """

    def __init__(self, source: Iterator[Entry[Value] | None], max_open_jobs: int) -> None:
        self._source = source
        self._max_open_jobs = max_open_jobs
        self._entries: deque[Entry[Value]] = deque()
        self._open_jobs: list[Job] = []
        self._held_bytes = 0
        self._is_exhausted = False

    @property
    def done(self) -> bool:
        return self._is_exhausted and not self._entries

    @property
    def open_jobs(self) -> list[Job]:
        self._open_jobs = [job for job in self._open_jobs if not job.done]
        return list(self._open_jobs)

    @property
    def room(self) -> int:
        return max(0, self._max_open_jobs - len(self.open_jobs))

    def fill(self) -> Iterator[Sequence[Job]]:
        """Takes in as many records as fit, and yields each one's jobs to be submitted."""
        room = self.room
        # Records come in bursts, so that the engine has a choice of lengths to group.
        if room < self._max_open_jobs // 4:
            return
        while room > 0 and not self._is_full() and (entry := self._next_entry()):
            self._entries.append(entry)
            self._open_jobs += entry.jobs
            self._held_bytes += entry.size_bytes
            room -= len(entry.jobs)
            if entry.jobs:
                yield entry.jobs

    def pop_finished(self) -> Iterator[Value]:
        while self._entries and all(job.done for job in self._entries[0].jobs):
            entry = self._entries.popleft()
            self._held_bytes -= entry.size_bytes
            yield entry.value

    def close(self) -> None:
        """Takes no more records from the source."""
        self._is_exhausted = True

    def _is_full(self) -> bool:
        max_entries = _MAX_HELD_WINDOWS * self._max_open_jobs
        return self._held_bytes >= _MAX_HELD_BYTES or len(self._entries) >= max_entries

    def _next_entry(self) -> Entry[Value] | None:
        try:
            return next(self._source)
        except StopIteration:
            self._is_exhausted = True
            return None
