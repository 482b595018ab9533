"""What a runner is told to do and what it answers: plain data that can cross to another process."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """The tokens of one row that a packed pass computes."""

    tokens: list[int]
    start: int
    blocks: list[int]
    sampled: bool

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class PackedPlan:
    spans: list[Span]
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Blocks to copy first, as (from, to), where beams part ways."""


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


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    min_kept: int = 1


@dataclass(slots=True)
class Draw:
    """How to choose one row's next token. It holds all the state, so the sampler has none."""

    sampling: Sampling | None = None
    """`None` is greedy."""
    noise_key: int = 0
    repetition_penalty: float = 1.0
    repeated: tuple[int, ...] = ()
    bias: dict[int, float] = field(default_factory=dict)
    allowed: bytes | None = None
    """One bit per token."""
    forced: tuple[int, ...] = ()
    candidates: int = 1
    """More than one for a beam, whose scores are log-probabilities."""
    renormalises: bool = False
    """Whether a beam's scores sum to one again after penalties and filters."""
    with_logprob: bool = False
    alternatives: int = 0


class Pick(NamedTuple):
    token: int
    score: float = 0.0
    rank_score: float = 0.0
    """The score plus sampling noise."""
    logprob: float | None = None
    """Under the model's own distribution, before penalties and temperature."""
    alternatives: tuple[tuple[int, float], ...] = ()


Candidates = list[Pick] | None
"""A draw's picks, best first. `None` if the model's scores were not finite."""
