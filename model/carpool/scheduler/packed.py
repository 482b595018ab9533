"""Plans passes of packed tokens over paged KV memory, under a token budget."""

from bisect import bisect_left
from operator import attrgetter

from carpool.plans.blocks import BLOCK_SIZE, blocks_for
from carpool.plans.forward import PackedPlan, Span
from carpool.scheduler.base import Scheduler, SchedulerOutput, copy_row
from carpool.scheduler.block_pool import BlockPool
from carpool.scheduler.sequence import Row, Sequence

_IS_SUSPECT = attrgetter("is_suspect")


class PackedScheduler(Scheduler):
    """Continuous batching with chunked prefill, a prefix cache, and preemption by recompute."""

    def __init__(self, pool: BlockPool, max_rows: int, max_tokens: int) -> None:
        super().__init__(max_rows, max_tokens)
        self.pool = pool
        self._copies: dict[Sequence, list[tuple[int, int]]] = {}
        self._solo_turns: dict[Sequence, int] = {}
        self._num_passes = 0
        self._last_pass_was_solo = False

    def schedule(self) -> SchedulerOutput:
        # All preemption comes first, because scheduling a token publishes its block.
        self._rebalance()
        memory_is_short = self._grow_running()
        self._num_passes += 1
        scheduled: dict[Sequence, int] = {}
        admitted = []
        # Shared passes alternate with those of the sequences that run alone.
        if self._last_pass_was_solo or not (self._wide or any(map(_IS_SUSPECT, self.running))):
            scheduled, budget = self._schedule_running()
            if not memory_is_short or not self.running:
                admitted = self._schedule_waiting(scheduled, budget)
        self._last_pass_was_solo = not scheduled
        scheduled = scheduled or self._schedule_solo()
        copies = [copy for pending in self._copies.values() for copy in pending]
        return SchedulerOutput(PackedPlan(_spans(scheduled), copies), scheduled, admitted)

    def commit(self, output: SchedulerOutput) -> None:
        for sequence, count in output.num_scheduled_tokens.items():
            # If a pending token has filled a block, the block's key is known only now.
            if (end := sequence.num_computed_tokens + count) % BLOCK_SIZE == 0:
                self.pool.publish(sequence.rows[0], end - 1, end)
        super().commit(output)
        self._copies.clear()

    def roll_back(self, output: SchedulerOutput) -> None:
        for sequence in output.num_scheduled_tokens:
            self._unpublish(sequence, sequence.num_computed_tokens)
        # These may have taken a prefix that the pass was to compute.
        for sequence in reversed(output.admitted):
            self.preempt(sequence)

    def allocate_draft_slots(self, sequence: Sequence, num_tokens: int) -> bool:
        blocks = sequence.rows[0].blocks
        missing = blocks_for(sequence.length + num_tokens) - len(blocks)
        if self._waiting or self.pool.free < 2 * missing:  # Real work has the first claim.
            return False
        blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def accept_draft_token(self, sequence: Sequence) -> None:
        start = sequence.num_computed_tokens
        self.pool.publish(sequence.rows[0], start, start + 1)
        super().accept_draft_token(sequence)

    def discard_kv(self, sequence: Sequence) -> None:
        self._unpublish(sequence, sequence.num_cached_tokens)
        super().discard_kv(sequence)

    def clear_suspicion(self, sequence: Sequence) -> None:
        if not sequence.reuses_prefixes:  # It did well without the cached prefix, so that is bad.
            for row in sequence.rows:
                self.pool.forget_prefix(row)
        super().clear_suspicion(sequence)

    def reset(self) -> None:
        super().reset()
        self.pool.forget_all_prefixes()

    def capacity(self, width: int) -> int:
        return self.pool.size // width * BLOCK_SIZE

    @property
    def memory_used(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def _grow_running(self) -> bool:
        """Gives each running row a place for its newest token. Says if that took a preemption."""
        before = self.preemptions
        # A lone row's last block is its own, so it needs another only when that is full.
        for sequence in [s for s in self.running if s.width > 1 or s.length % BLOCK_SIZE == 1]:
            while sequence in self.running and not self._grow(sequence):
                self.preempt(self._victim(self.running))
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
                    self.pool.release(row.blocks[last:])
                    row.blocks = row.blocks[:last]
                row.blocks.append(block)
        return True

    def _schedule_running(self) -> tuple[dict[Sequence, int], int]:
        """Splits the token budget evenly, and passes on what a sequence cannot use.

        So decoding rows get their token, and long prompts share the rest. A new request that is
        about to be admitted gets a share too. Returns the budget that is left, as well.
        """
        sharing = [s for s in self.running if not (s.is_suspect or s is self._wide)]
        num_shares, budget = len(sharing), self.token_budget
        scheduled = self._schedule_decoding(sharing) if budget >= self._slots.total() else {}
        budget -= len(scheduled)
        sharing = [sequence for sequence in sharing if sequence not in scheduled]
        if any(sequence.num_uncomputed_tokens > 1 for sequence in sharing):
            newcomer = self._next_to_admit()
            if newcomer and newcomer.request_id not in self._slots:
                num_shares += 1
        for sequence in sorted(sharing, key=lambda sequence: sequence.num_uncomputed_tokens):
            if scheduled and budget < len(sequence.rows):
                break
            share = budget // (num_shares - len(scheduled))
            scheduled[sequence] = self._schedule_tokens(sequence, share)
            budget -= scheduled[sequence] * len(sequence.rows)
        return scheduled, budget

    def _schedule_decoding(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """Gives its token to each lone row that lacks just one. Most rows of most passes do."""
        decoding = [s for s in sequences if s.width == 1 and s.length - s.num_computed_tokens == 1]
        for sequence in [s for s in decoding if s.length % BLOCK_SIZE == 0]:
            self._schedule_tokens(sequence, 1)
        return dict.fromkeys(decoding, 1)

    def _schedule_waiting(self, scheduled: dict[Sequence, int], budget: int) -> list[Sequence]:
        """Admits sequences while the budget lasts, adds them to `scheduled`, and returns them."""
        admitted = []
        while budget > 0 and (sequence := self._next_to_admit()):
            if scheduled and budget < len(sequence.rows) and not self._is_wide(sequence):
                break
            self._admit(sequence)
            admitted.append(sequence)
            if not self._runs_alone(sequence):
                scheduled[sequence] = self._schedule_tokens(sequence, budget)
                budget -= scheduled[sequence] * len(sequence.rows)
        return admitted

    def _schedule_solo(self) -> dict[Sequence, int]:
        """Of the sequences that run alone, it is the turn of the one that has waited longest."""
        solos = filter(self._runs_alone, self.running)
        sequence = min(solos, key=lambda solo: self._solo_turns.get(solo, 0))
        self._solo_turns[sequence] = self._num_passes
        return {sequence: self._schedule_tokens(sequence, self.token_budget)}

    def _schedule_tokens(self, sequence: Sequence, budget: int) -> int:
        count = min(sequence.num_uncomputed_tokens, max(1, budget // len(sequence.rows)))
        start = sequence.num_computed_tokens
        # A pass writes all its KV before it reads any, so rows of the same pass can share blocks.
        for row in sequence.rows:
            is_pending = row.tokens[start + count - 1] < 0
            self.pool.publish(row, start, start + count - is_pending)
        return count

    def _admit(self, sequence: Sequence) -> None:
        self._start([sequence])
        for row, prefix in zip(sequence.rows, self._cached_prefixes(sequence), strict=True):
            row.blocks = self.pool.share(prefix)
        sequence.num_cached_tokens = len(sequence.rows[0].blocks) * BLOCK_SIZE
        sequence.num_computed_tokens = sequence.num_cached_tokens
        for row in sequence.rows:
            missing = blocks_for(sequence.length) - len(row.blocks)
            row.blocks += [self.pool.allocate() for _ in range(missing)]

    def _cached_prefixes(self, sequence: Sequence) -> list[list[int]]:
        if not sequence.reuses_prefixes:
            return [[] for _ in sequence.rows]
        prefixes = [self.pool.cached_prefix(row) for row in sequence.rows]
        shortest = min(map(len, prefixes))
        return [prefix[:shortest] for prefix in prefixes]

    def _memory_free(self) -> int:
        return self.pool.free

    def _memory_needed(self, sequence: Sequence) -> int:
        return blocks_for(sequence.length) * len(sequence.rows)

    def _memory_held(self, sequence: Sequence) -> int:
        return len(sequence.rows[0].blocks) - sequence.num_cached_tokens // BLOCK_SIZE

    def _has_memory_for(self, sequence: Sequence) -> bool:
        if super()._has_memory_for(sequence):
            return True
        # A cached block that a running sequence holds takes nothing from the free ones.
        prefixes = self._cached_prefixes(sequence)
        fresh = (blocks_for(sequence.length) - len(prefixes[0])) * len(sequence.rows)
        return fresh + self.pool.count_idle(set().union(*prefixes)) <= self.pool.free

    def _fork(self, sequence: Sequence, parents: list[int]) -> None:
        """A parent's first child takes its row over. Another child takes the place of a row with
        no child, so that only the blocks in which those two differ change hands.
        """
        childless = [row for index, row in enumerate(sequence.rows) if index not in parents]
        rows, taken = [], set()
        for parent in parents:
            row = sequence.rows[parent]
            if parent in taken:
                row = copy_row(row)
                replaced = childless.pop() if childless else Row([])
                common = _common_length(row.blocks, replaced.blocks)
                self.pool.share(row.blocks[common:])
                self.pool.release(replaced.blocks[common:])
            taken.add(parent)
            rows.append(row)
        for row in childless:
            self.pool.release(row.blocks)
        sequence.rows = rows

    def _unpublish(self, sequence: Sequence, first_token: int) -> None:
        for row in sequence.rows:
            self.pool.unpublish(row.blocks[first_token // BLOCK_SIZE :])

    def _release(self, sequence: Sequence) -> None:
        self._copies.pop(sequence, None)
        self._solo_turns.pop(sequence, None)
        for row in sequence.rows:
            self.pool.release(row.blocks)
            row.blocks = []


def _common_length(first: list[int], second: list[int]) -> int:
    """Bisects, so that the comparing happens in C however long the context is."""
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])


def _spans(scheduled: dict[Sequence, int]) -> list[Span]:
    return [
        Span(row.tokens[start : start + count], start, row.blocks, start + count == sequence.length)
        for sequence, count in scheduled.items()
        for start in [sequence.num_computed_tokens]
        for row in sequence.rows
    ]
