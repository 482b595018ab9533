"""Shares vLLM's rows fairly among requests."""

from collections import Counter
from collections.abc import Iterator
from typing import Generic

from carpool.scheduler.waiting import Waiter, WaitingQueue

# vLLM never preempts a row to make way for another, so one slot in this many is kept for newcomers.
_SLOTS_PER_SPARE = 16


class Slots(Generic[Waiter]):
    """The rows that wait in Carpool, and a count of those that vLLM has."""

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self._waiting: WaitingQueue[Waiter] = WaitingQueue()
        self._started: set[Waiter] = set()
        self._held: Counter[int] = Counter()
        self._turn = 0

    @property
    def num_started(self) -> int:
        return len(self._started)

    def add(self, row: Waiter) -> None:
        self._waiting.append(row)

    def remove(self, row: Waiter) -> bool:
        """Says whether vLLM had the row."""
        if row not in self._started:
            self._waiting.remove(row)
            return False
        self._started.remove(row)
        self._held[row.request_id] -= 1
        if not self._held[row.request_id]:
            del self._held[row.request_id]
        return True

    def start(self) -> Iterator[tuple[Waiter, int]]:
        """Yields the rows that may go to vLLM now, each with its priority there.

        If vLLM is short of KV memory, a request's first row passes one batch of others, no more.
        """
        while self._waiting and (free := self.max_rows - len(self._started)) > 0:
            row = next(self._waiting.heads(self._held))
            is_first = row.request_id not in self._held
            if not is_first and free <= self.max_rows // _SLOTS_PER_SPARE:
                return
            self._waiting.remove(row)
            self._waiting.end_turn(row.request_id)
            self._started.add(row)
            self._held[row.request_id] += 1
            self._turn += 1
            yield row, self._turn + (0 if is_first else self.max_rows)
