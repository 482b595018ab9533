"""Plans passes for models that cannot be packed: cohorts of similar length take turns."""

import itertools
from collections import deque
from dataclasses import dataclass

from carpool.plans.forward import PaddedPlan
from carpool.scheduler.base import Scheduler, SchedulerOutput, copy_rows
from carpool.scheduler.sequence import Sequence

# Past this many, arrivals wait and so form fuller cohorts.
_MAX_COHORTS = 8
_LOOKAHEAD = 256
_FREE_PADDING = 32


@dataclass(eq=False)
class _Cohort:
    id: int
    cache_rows: dict[Sequence, list[int]]
    """For each row of each member, the row of the runner's cache that it continues."""
    tokens_per_row: int


class PaddedScheduler(Scheduler):
    def __init__(
        self, memory_tokens: int, max_rows: int, max_tokens: int, max_length: int, may_pad: bool
    ) -> None:
        super().__init__(max_rows, max_tokens)
        self._memory_tokens = memory_tokens
        self._max_length = max_length
        self._may_pad = may_pad
        self._cohorts: deque[_Cohort] = deque()
        self._cohort_of: dict[Sequence, _Cohort] = {}
        self._ids = itertools.count()
        self._just_started = False

    def schedule(self) -> SchedulerOutput:
        if len(self._cohorts) < _MAX_COHORTS:
            self._preempt_for_fairness()
        # Starts alternate with turns, so a flow of arrivals cannot stall the running cohorts.
        members = [] if self._just_started and self._cohorts else self._gather()
        self._just_started = bool(members)
        return self._start(members) if members else self._take_turn()

    def branch(self, sequence: Sequence, parents: list[int]) -> None:
        cache_rows = self._cohort_of[sequence].cache_rows
        cache_rows[sequence] = [cache_rows[sequence][parent] for parent in parents]
        sequence.rows = copy_rows(sequence, parents)

    def capacity(self, width: int) -> int:
        return self._memory_tokens // width

    @property
    def memory_used(self) -> float:
        return self._reserved() / self._memory_tokens

    def _gather(self) -> list[Sequence]:
        """The next sequence in line, and waiting ones that can join it with little padding."""
        first = self._next_waiting()
        if not first or len(self._cohorts) >= _MAX_COHORTS:
            return []
        if not self._has_seat_for(first) or not self._has_memory_for(first):
            return []
        seats = self.max_rows - self._seats.total()
        # Cohorts never merge, so a backlog waits for several seats rather than take them singly.
        if self._seats[first.request_id] and seats < self.max_rows // 4:
            return []
        members = [first]
        memory = self._memory_tokens - self._reserved()
        for other in itertools.islice(self._in_arrival_order(), _LOOKAHEAD):
            if other is not first and self._go_together([*members, other], seats, memory):
                members.append(other)
        return members

    def _go_together(self, members: list[Sequence], seats: int, memory: int) -> bool:
        prompts = [len(member.source) or member.length for member in members]
        longest, shortest = max(prompts), min(prompts)
        rows = sum(member.width for member in members)
        # Decoders of encoder-decoder models take positions from the cache, so cannot be padded.
        decoders_align = not members[0].source or members[0].length == members[-1].length
        return (
            decoders_align
            and longest <= (2 * shortest + _FREE_PADDING if self._may_pad else shortest)
            and longest * sum(len(member.rows) for member in members) <= self.token_budget
            and _final_length(members) <= self._max_length
            and rows <= seats
            and rows * _tokens_per_row(members) <= memory
        )

    def _start(self, members: list[Sequence]) -> SchedulerOutput:
        cohort = _Cohort(next(self._ids), _number_rows(members), _tokens_per_row(members))
        self._cohorts.append(cohort)
        for member in members:
            self._seat(member)
            self._cohort_of[member] = cohort
        plan = PaddedPlan(
            cohort.id,
            tokens=[list(row.tokens) for member in members for row in member.rows],
            sources=[member.source for member in members if member.source for _ in member.rows],
            live_cohorts=self._live(),
        )
        return SchedulerOutput(plan, {member: member.num_uncomputed_tokens for member in members})

    def _take_turn(self) -> SchedulerOutput:
        cohort = self._cohorts[0]
        self._cohorts.rotate(-1)
        members = list(cohort.cache_rows)
        plan = PaddedPlan(
            cohort.id,
            tokens=[row.tokens[-1:] for member in members for row in member.rows],
            parents=[row for rows in cohort.cache_rows.values() for row in rows],
            live_cohorts=self._live(),
        )
        cohort.cache_rows = _number_rows(members)
        return SchedulerOutput(plan, dict.fromkeys(members, 1))

    def shrink(self, step: SchedulerOutput) -> bool:
        if len(step.num_scheduled_tokens) > 1:
            self.max_rows = sum(len(sequence.rows) for sequence in step.num_scheduled_tokens) // 2
        elif len(self._cohorts) > 1:  # The other cohorts' caches are what is in the way.
            self.max_rows = self._seats.total() // 2
        else:
            return False
        return True

    def _live(self) -> frozenset[int]:
        return frozenset(cohort.id for cohort in self._cohorts)

    def _reserved(self) -> int:
        return sum(
            member.width * cohort.tokens_per_row for member, cohort in self._cohort_of.items()
        )

    def _has_memory_for(self, sequence: Sequence) -> bool:
        needed = sequence.width * _tokens_per_row([sequence])
        return not self.running or self._reserved() + needed <= self._memory_tokens

    def _release(self, sequence: Sequence) -> None:
        cohort = self._cohort_of.pop(sequence)
        del cohort.cache_rows[sequence]
        if not cohort.cache_rows:
            self._cohorts.remove(cohort)


def _final_length(members: list[Sequence]) -> int:
    """How wide the cohort's rows can get, padding included."""
    still_to_come = max(member.max_length - member.length for member in members)
    return max(member.length for member in members) + still_to_come


def _tokens_per_row(members: list[Sequence]) -> int:
    return _final_length(members) + max(len(member.source) for member in members)


def _number_rows(members: list[Sequence]) -> dict[Sequence, list[int]]:
    numbers = itertools.count()
    return {member: [next(numbers) for _ in member.rows] for member in members}
