"""Reads a long input only as far ahead as it takes to keep the batch full."""

import math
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


@dataclass
class Room:
    """How much more a window can take."""

    rows: int
    tokens: float
    records: int
    size_bytes: int

    def __bool__(self) -> bool:
        return min(self.rows, self.tokens, self.records, self.size_bytes) > 0

    def take(self, jobs: Sequence[Job], size_bytes: int) -> None:
        self.rows -= sum(job.parameters.rows for job in jobs)
        self.tokens -= sum(job.prompt_tokens for job in jobs)
        self.records -= 1
        self.size_bytes -= size_bytes


class ReadAhead(Generic[Value]):
    """A sliding window over records, which leave it in the order in which they came."""

    def __init__(self, max_rows: int, max_tokens: float = math.inf) -> None:
        self._max_rows = max_rows
        self._max_tokens = max_tokens
        self._records: deque[tuple[Value, Sequence[Job], int]] = deque()
        self._open_jobs: list[Job] = []
        self._held_bytes = 0

    def __len__(self) -> int:
        return len(self._records)

    def open_jobs(self) -> list[Job]:
        self._open_jobs = [job for job in self._open_jobs if not job.done]
        return list(self._open_jobs)

    def room(self) -> Room:
        jobs = self.open_jobs()
        return Room(
            rows=self._max_rows - sum(job.parameters.rows for job in jobs),
            tokens=self._max_tokens - sum(job.prompt_tokens for job in jobs),
            records=_MAX_HELD_WINDOWS * self._max_rows - len(self._records),
            size_bytes=_MAX_HELD_BYTES - self._held_bytes,
        )

    def room_for_burst(self) -> Room | None:
        """Records are read in bursts, so that the engine has a choice of lengths to group."""
        room = self.room()
        return room if room and room.rows >= self._max_rows // 4 else None

    def add(self, value: Value, jobs: Sequence[Job], size_bytes: int) -> None:
        self._records.append((value, jobs, size_bytes))
        self._open_jobs += jobs
        self._held_bytes += size_bytes

    def pop_finished(self) -> Iterator[Value]:
        """Yields the values of the records at the front whose jobs are all done."""
        while self._records and all(job.done for job in self._records[0][1]):
            value, _, size_bytes = self._records.popleft()
            self._held_bytes -= size_bytes
            yield value
