"""What the sampler is told about each row, and what it answers."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class SamplingFilters:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    min_kept: int = 1


@dataclass(slots=True)
class SamplingMetadata:
    """How to choose one row's next token. It holds all the state, so the sampler has none."""

    sampling: SamplingFilters | None = None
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


class SampledToken(NamedTuple):
    token: int
    score: float = 0.0
    rank_score: float = 0.0
    """The score plus sampling noise."""
    logprob: float | None = None
    """Under the model's own distribution, before penalties and temperature."""
    alternatives: tuple[tuple[int, float], ...] = ()


SampledTokens = list[SampledToken] | None
"""A draw's picks, best first. `None` if the model's scores were not finite."""
