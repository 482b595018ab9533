"""What Carpool and the process that holds vLLM say to each other. All of it is plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from carpool.errors import CarpoolError
from carpool.plans.sampling import SampledToken
from carpool.settings import Settings


class Launch(NamedTuple):
    """The first message: what to load."""

    location: str
    settings: Settings


@dataclass(frozen=True)
class Loaded:
    """The answer to `Launch`: the limits that vLLM has settled on."""

    summary: str
    max_rows: int
    max_tokens: int
    max_length: int
    speculates: bool


class Generate(NamedTuple):
    """One answer to generate. vLLM sees token ids, and never text."""

    row_id: int
    prompt: list[int]
    sampling: dict[str, Any]
    """Arguments of vLLM's `SamplingParams`."""
    grammar: str | None = None
    cache_salt: str = ""
    priority: int = 0
    """The lowest goes first."""


class Abort(NamedTuple):
    """Frees a row."""

    row_id: int


class RowOutput(NamedTuple):
    """A row's new tokens."""

    row_id: int
    tokens: list[SampledToken]
    cached_tokens: int = 0
    is_last: bool = False
    error: CarpoolError | None = None


@dataclass
class PassOutput:
    """What one of vLLM's passes gave. A pass that only read prompts has no rows."""

    rows: list[RowOutput] = field(default_factory=list)
    memory_used: float = 0.0
    preemptions: int = 0
