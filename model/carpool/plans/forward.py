"""What one forward pass computes."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """The tokens of one row that a packed pass computes."""

    tokens: list[int]
    """A pending token, which the pass before is still sampling in its row n, is given as `~n`."""
    start: int
    blocks: list[int]
    """The row's own list, which only ever grows. Any other change makes a new list."""
    sampled: bool

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class PackedPlan:
    """One pass of packed tokens over paged KV memory."""

    spans: list[Span]
    copies: list[tuple[int, int]] = field(default_factory=list)
    """The blocks to copy first, as (from, to), because beams have diverged in them."""
    has_pending_tokens: bool = False


@dataclass(frozen=True)
class PaddedPlan:
    """One pass of one cohort: rows that started together and share a transformers cache."""

    cohort: int
    tokens: list[list[int]]
    """Whole rows on the first pass, then each row's newest token."""
    sources: list[list[int]] = field(default_factory=list)
    parents: list[int] | None = None
    """The row of the previous pass that each row continues. `None` on the first pass."""
    live_cohorts: frozenset[int] = frozenset()


Plan = PackedPlan | PaddedPlan
