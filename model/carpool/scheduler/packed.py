"""Plans passes of packed tokens over paged KV memory, under a token budget."""

from carpool.plans.blocks import BLOCK_SIZE, blocks_for
from carpool.plans.forward import PackedPlan, Span
from carpool.scheduler.base import Scheduler, SchedulerOutput, copy_rows
from carpool.scheduler.block_pool import BlockPool
from carpool.scheduler.sequence import Sequence


class PackedScheduler(Scheduler):
    def __init__(self, pool: BlockPool, max_rows: int, max_tokens: int) -> None:
        super().__init__(max_rows, max_tokens)
        self.pool = pool
        self._copies: dict[Sequence, list[tuple[int, int]]] = {}

    def schedule(self) -> SchedulerOutput:
        # All preemption comes before the first grant, because a grant publishes its blocks.
        self._preempt_for_fairness()
        memory_is_short = self._grow_running()
        num_scheduled_tokens, budget = self._grant_running()
        num_cached_tokens = {}
        while (budget > 0 and not memory_is_short) or not num_scheduled_tokens:
            sequence = self._next_waiting()
            if not sequence or not self._has_seat_for(sequence):
                break
            if (num_scheduled_tokens and budget < len(sequence.rows)) or not self._has_memory_for(
                sequence
            ):
                break
            self._admit(sequence)
            num_cached_tokens[sequence] = sequence.num_computed_tokens
            num_scheduled_tokens[sequence] = self._grant(sequence, budget)
            budget -= num_scheduled_tokens[sequence] * len(sequence.rows)
        copies = [copy for pending in self._copies.values() for copy in pending]
        self._copies.clear()
        return SchedulerOutput(
            PackedPlan(_spans(num_scheduled_tokens), copies),
            num_scheduled_tokens,
            num_cached_tokens,
        )

    def branch(self, sequence: Sequence, parents: list[int]) -> None:
        rows = copy_rows(sequence, parents)
        for row in rows:
            self.pool.share(row.blocks)
        self._release(sequence)
        sequence.rows = rows

    def allocate_draft_slots(self, sequence: Sequence, tokens: int) -> bool:
        blocks = sequence.rows[0].blocks
        missing = blocks_for(sequence.length + tokens) - len(blocks)
        if self._waiting or self.pool.free < 2 * missing:  # Real work has the first claim.
            return False
        blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def accept_draft_tokens(self, sequence: Sequence, tokens: int) -> None:
        self.pool.publish(
            sequence.rows[0], sequence.num_computed_tokens, sequence.num_computed_tokens + tokens
        )
        super().accept_draft_tokens(sequence, tokens)

    def drain(self) -> list[Sequence]:
        sequences = super().drain()
        self.pool.forget_prefixes()
        return sequences

    def capacity(self, width: int) -> int:
        return self.pool.size // width * BLOCK_SIZE

    @property
    def memory_used(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def _grow_running(self) -> bool:
        """Gives each running row a place for its newest token. True if that took a preemption."""
        before = self.preemptions
        for sequence in list(self.running):
            while sequence in self.running and not self._grow(sequence):
                self._preempt(self._victim())
        return self.preemptions > before

    def _grow(self, sequence: Sequence) -> bool:
        last = blocks_for(sequence.length) - 1
        for row in sequence.rows:
            is_missing = len(row.blocks) <= last
            # Beams share their last block until they write to it.
            if is_missing or self.pool.holders(row.blocks[last]) > 1:
                if not self.pool.free:
                    return False
                block = self.pool.allocate()
                if not is_missing:
                    self._copies.setdefault(sequence, []).append((row.blocks[last], block))
                    self.pool.release([row.blocks.pop()])
                row.blocks.append(block)
        return True

    def _grant_running(self) -> tuple[dict[Sequence, int], int]:
        """Small debts are paid in full; long prompts share what is left with a new caller."""
        waiting = self._next_waiting()
        has_newcomer = (
            waiting and not self._seats[waiting.request_id] and self._has_seat_for(waiting)
        )
        claimants = len(self.running) + bool(has_newcomer)
        num_scheduled_tokens: dict[Sequence, int] = {}
        budget = self.token_budget
        for sequence in sorted(self.running, key=lambda sequence: sequence.num_uncomputed_tokens):
            if num_scheduled_tokens and budget < len(sequence.rows):
                break
            num_scheduled_tokens[sequence] = self._grant(
                sequence, budget // (claimants - len(num_scheduled_tokens))
            )
            budget -= num_scheduled_tokens[sequence] * len(sequence.rows)
        return num_scheduled_tokens, budget

    def _grant(self, sequence: Sequence, budget: int) -> int:
        granted = min(sequence.num_uncomputed_tokens, max(1, budget // len(sequence.rows)))
        # A pass writes all its KV before it reads any, so rows of the same pass can share blocks.
        for row in sequence.rows:
            self.pool.publish(
                row, sequence.num_computed_tokens, sequence.num_computed_tokens + granted
            )
        return granted

    def _cached_prefixes(self, sequence: Sequence) -> list[list[int]]:
        prefixes = [self.pool.cached_prefix(row) for row in sequence.rows]
        shortest = min(map(len, prefixes))
        return [prefix[:shortest] for prefix in prefixes]

    def _has_memory_for(self, sequence: Sequence) -> bool:
        prefixes = self._cached_prefixes(sequence)
        idle = {block for prefix in prefixes for block in prefix if not self.pool.holders(block)}
        fresh = (blocks_for(sequence.length) - len(prefixes[0])) * len(sequence.rows)
        return fresh + len(idle) <= self.pool.free

    def _admit(self, sequence: Sequence) -> None:
        self._seat(sequence)
        for row, prefix in zip(sequence.rows, self._cached_prefixes(sequence), strict=True):
            row.blocks = self.pool.share(prefix)
        sequence.num_computed_tokens = len(sequence.rows[0].blocks) * BLOCK_SIZE
        for row in sequence.rows:
            missing = blocks_for(sequence.length) - len(row.blocks)
            row.blocks += [self.pool.allocate() for _ in range(missing)]

    def _release(self, sequence: Sequence) -> None:
        self._copies.pop(sequence, None)
        for row in sequence.rows:
            self.pool.release(row.blocks)
            row.blocks = []


def _spans(num_scheduled_tokens: dict[Sequence, int]) -> list[Span]:
    spans = []
    for sequence, granted in num_scheduled_tokens.items():
        start, catches_up = sequence.num_computed_tokens, granted == sequence.num_uncomputed_tokens
        spans += [
            Span(row.tokens[start : start + granted], start, row.blocks, catches_up)
            for row in sequence.rows
        ]
    return spans
