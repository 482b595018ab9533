"""What the sampler is told about each row, and what it answers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenArray = NDArray[np.int64]

LEAST_LOGPROB = -9999.0  # JSON has no infinity.
NOT_FINITE = "the model's scores for this input are not finite; try a wider dtype"


@dataclass(frozen=True, slots=True)
class SamplingFilters:
    """The temperature and the filters that shape a row's distribution."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    min_kept: int = 1


class TokenBias(NamedTuple):
    """Amounts to add to the scores of some tokens. An amount of minus infinity is a ban."""

    tokens: TokenArray
    amounts: NDArray[np.float32]


class Penalties(NamedTuple):
    """What a row's earlier tokens cost it. The lists only ever grow, so devices keep copies."""

    prompt: list[int]
    """Its distinct tokens, if they count."""
    answer: list[int]
    answer_length: int
    """What the list has beyond this belongs to a draft or to another beam."""
    repetition: float
    presence: float
    frequency: float


@dataclass(frozen=True, slots=True)
class BeamGroup:
    """The rows of one beam search, which follow each other and compete for the next places."""

    num_rows: int
    width: int
    num_candidates: int
    end_tokens: tuple[int, ...]
    renormalises: bool
    """Whether a row's probabilities sum to one again after penalties and filters."""


@dataclass(slots=True)
class SamplingMetadata:
    """How to choose one row's next token. The result depends on nothing else."""

    filters: SamplingFilters | None = None
    """`None` asks for the best token."""
    noise_key: int = 0
    penalties: Penalties | None = None
    biases: tuple[TokenBias, ...] = ()
    allowed: bytes | None = None
    """A grammar's mask, with one bit per token."""
    forced: tuple[int, ...] = ()
    beam_group: BeamGroup | None = None
    beam_score: float = 0.0
    with_logprob: bool = False
    num_alternatives: int = 0


class SampledToken(NamedTuple):
    """A token that the sampler chose."""

    token: int
    score: float = 0.0
    """For a beam, what the token adds to the beam's score."""
    logprob: float | None = None
    """It is under the model's own distribution, before penalties and temperature."""
    alternatives: tuple[tuple[int, float], ...] = ()


SampledTokens = list[SampledToken] | None
"""One row's token, or a beam's candidates. `None` means that the logits were not finite."""
