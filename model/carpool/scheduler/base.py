"""What the packed and padded schedulers share: seats, a fair queue and the shape of a step."""

import math
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from carpool.plans.forward import Plan
from carpool.scheduler.sequence import Row, Sequence


@dataclass(frozen=True)
class SchedulerOutput:
    plan: Plan
    num_scheduled_tokens: dict[Sequence, int]
    """Tokens per row that each sequence computes, in the plan's order."""
    num_cached_tokens: dict[Sequence, int] = field(default_factory=dict)
    """Tokens that each newly admitted sequence found in the prefix cache."""

    @property
    def tokens(self) -> int:
        return sum(
            granted * len(sequence.rows) for sequence, granted in self.num_scheduled_tokens.items()
        )


class Scheduler(ABC):
    def __init__(self, max_rows: int, max_tokens: int) -> None:
        self.max_rows = max_rows
        self.max_tokens = max_tokens
        self.latency_token_budget = math.inf
        """What a latency goal allows in one pass."""
        self.preemptions = 0
        self.running: dict[Sequence, None] = {}  # oldest first
        self._waiting: OrderedDict[int, OrderedDict[Sequence, None]] = OrderedDict()
        self._seats: Counter[int] = Counter()  # rows held, by caller

    @abstractmethod
    def schedule(self) -> SchedulerOutput:
        """The next pass. There must be a sequence to run."""

    @abstractmethod
    def branch(self, sequence: Sequence, parents: list[int]) -> None:
        """Replaces the sequence's rows with copies of the rows at `parents`."""

    @abstractmethod
    def capacity(self, width: int) -> int:
        """The longest sequence of `width` rows that fits in memory by itself."""

    @property
    @abstractmethod
    def memory_used(self) -> float:
        """The share of KV memory that running sequences hold."""

    @abstractmethod
    def _release(self, sequence: Sequence) -> None: ...

    @property
    def token_budget(self) -> int:
        """A latency goal slows the reading of prompts, and never stalls a running row."""
        return int(min(self.max_tokens, max(self.latency_token_budget, self.max_rows)))

    def allocate_draft_slots(self, sequence: Sequence, tokens: int) -> bool:
        """Whether this many guessed tokens may follow the sequence's own in this pass."""
        return False

    def accept_draft_tokens(self, sequence: Sequence, tokens: int) -> None:
        """Counts guessed tokens that turned out right as computed."""
        sequence.num_computed_tokens += tokens

    def add(self, sequence: Sequence) -> None:
        self._waiting.setdefault(sequence.request_id, OrderedDict())[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._unseat(sequence)
        else:
            self._dequeue(sequence)

    def drain(self) -> list[Sequence]:
        """Takes every sequence out and distrusts all that was computed, as after a failed pass."""
        sequences = [*self.running, *self._in_arrival_order()]
        for sequence in sequences:
            self.remove(sequence)
        return sequences

    def shrink(self, step: SchedulerOutput) -> bool:
        """Lowers the ceilings below a step that ran out of memory. False if none can be."""
        rows = sum(len(sequence.rows) for sequence in step.num_scheduled_tokens)
        if step.tokens > rows and self.max_tokens > step.tokens // 2:
            self.max_tokens = step.tokens // 2
        elif len(step.num_scheduled_tokens) > 1:
            self.max_rows = rows // 2
        else:
            return False
        return True

    def _next_waiting(self) -> Sequence | None:
        """The oldest sequence of the caller who holds the fewest seats."""
        if not self._waiting:
            return None
        return next(iter(self._waiting[min(self._waiting, key=self._seats.__getitem__)]))

    def _in_arrival_order(self) -> Iterator[Sequence]:
        for queue in self._waiting.values():
            yield from queue

    def _has_seat_for(self, sequence: Sequence) -> bool:
        return not self.running or self._seats.total() + sequence.width <= self.max_rows

    def _seat(self, sequence: Sequence) -> None:
        self._dequeue(sequence)
        if sequence.request_id in self._waiting:
            self._waiting.move_to_end(sequence.request_id)
        self.running[sequence] = None
        self._seats[sequence.request_id] += sequence.width

    def _preempt_for_fairness(self) -> None:
        """Takes seats from a caller with many for a waiting caller with few."""
        while self._seats.total() > self.max_rows and len(self.running) > 1:
            self._preempt(self._victim())
        while (sequence := self._next_waiting()) and self.running:
            victim = self._victim()
            own = self._seats[sequence.request_id]
            if self._seats[victim.request_id] - victim.width < own + sequence.width:
                return
            # Memory is taken only for a caller's first seat; more than that would thrash.
            if self._has_seat_for(sequence) and (own or self._has_memory_for(sequence)):
                return
            self._preempt(victim)

    @abstractmethod
    def _has_memory_for(self, sequence: Sequence) -> bool: ...

    def _victim(self) -> Sequence:
        """The newest sequence of the caller who has the most running."""
        counts = Counter(sequence.request_id for sequence in self.running)
        return max(reversed(self.running), key=lambda sequence: counts[sequence.request_id])

    def _preempt(self, sequence: Sequence) -> None:
        """Its tokens are kept, and computed again when it is next admitted."""
        self._unseat(sequence)
        if sequence.request_id not in self._waiting:
            self.add(sequence)
            self._waiting.move_to_end(sequence.request_id, last=False)
        else:
            self.add(sequence)
            self._waiting[sequence.request_id].move_to_end(sequence, last=False)
        self.preemptions += 1

    def _unseat(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._seats[sequence.request_id] -= sequence.width
        if not self._seats[sequence.request_id]:
            del self._seats[sequence.request_id]
        self._release(sequence)
        sequence.num_computed_tokens = 0

    def _dequeue(self, sequence: Sequence) -> None:
        queue = self._waiting[sequence.request_id]
        del queue[sequence]
        if not queue:
            del self._waiting[sequence.request_id]


def copy_rows(sequence: Sequence, parents: list[int]) -> list[Row]:
    rows = [sequence.rows[parent] for parent in parents]
    return [Row(list(row.tokens), list(row.blocks), list(row.block_keys), row.salt) for row in rows]
