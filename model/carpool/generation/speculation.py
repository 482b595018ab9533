"""Checks guessed tokens in the pass that makes the next one.

A guessed token rides as one more row over the same KV blocks, with the draw that its position
would have had anyway. So the answer is unchanged, greedy or sampled.
"""

from collections.abc import Collection, Iterator

from carpool.generation.decoding import Decoding
from carpool.plans.forward import PackedPlan, Span
from carpool.plans.sampling import SampledTokens, SamplingMetadata
from carpool.scheduler.base import Scheduler, SchedulerOutput
from carpool.scheduler.cost_model import CostModel

# In a larger pass there is no idle arithmetic to spend.
_MOST_TOKENS = 4


class DraftTokens:
    """Adds its rows to the step's plan."""

    def __init__(
        self,
        step: SchedulerOutput,
        ready: Collection[Decoding],
        scheduler: Scheduler,
        cost: CostModel,
        is_wanted: bool,
    ) -> None:
        self._scheduler = scheduler
        self._guessed: list[tuple[Decoding, int, list[int]]] = []
        self.draws: list[SamplingMetadata] = []
        if not is_wanted or not isinstance(step.plan, PackedPlan) or step.tokens > _MOST_TOKENS:
            return
        # The tokens that the batch would have made in the time that one more adds to its pass.
        cost_per_token = step.tokens / (cost.overhead_tokens + step.tokens)
        spare = min(scheduler.max_rows, scheduler.token_budget) - step.tokens
        for decoding in ready:
            sequence = decoding.sequence
            tokens = decoding.guess(cost_per_token)[: max(0, spare - len(self.draws))]
            if tokens and scheduler.allocate_draft_slots(sequence, len(tokens)):
                self._guessed.append((decoding, sequence.length, tokens))
                for n, token in enumerate(tokens):
                    blocks = sequence.rows[0].blocks
                    step.plan.spans.append(Span([token], sequence.length + n, blocks, True))
                    self.draws.append(decoding.draw_after(tokens[: n + 1]))

    def confirmed(self, picks: list[SampledTokens]) -> Iterator[tuple[Decoding, SampledTokens]]:
        """The pick after each token that was guessed right. Apply each before taking the next."""
        remaining = iter(picks)
        for decoding, start, tokens in self._guessed:
            sequence, own = decoding.sequence, [next(remaining) for _ in tokens]
            for n, pick in enumerate(own):
                is_right = sequence.rows[0].tokens[start:] == tokens[: n + 1]
                if not (is_right and pick and sequence in self._scheduler.running):
                    break
                self._scheduler.accept_draft_tokens(sequence, 1)
                yield decoding, pick
