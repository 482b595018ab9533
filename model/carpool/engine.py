"""What the service needs from an engine."""

from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from carpool.errors import Fault
from carpool.jobs.job import Job

Prepared = TypeVar("Prepared")


@dataclass
class PassReport:
    """What happened in one step."""

    tokens: dict[Job, int] = field(default_factory=dict)
    """The tokens that each job had in the pass."""
    changed: dict[Job, None] = field(default_factory=dict)
    """The jobs that gained a token or ended, in order."""
    preemptions: int = 0
    overlapped_seconds: float = 0.0
    """How long the device worked, if it is one that works while the host does."""


class Engine(Protocol[Prepared]):
    """A model behind a queue. Its methods belong to the stepping thread unless they say not."""

    fallbacks: list[str]
    """The settings whose speed-ups failed their self-checks at load."""

    @property
    def max_rows(self) -> int: ...

    @property
    def max_tokens(self) -> int: ...

    @property
    def memory_used(self) -> float: ...

    @property
    def fault(self) -> Fault | None:
        """Why the engine cannot serve, if it cannot. Any thread may ask."""

    def gauges(self) -> dict[str, float]:
        """The cost model's fitted numbers, and the token budget that follows from them."""

    def set_limits(self, rows: int, tokens: int) -> None:
        """Sets the most in one pass, up to what the engine was loaded with. The tuner uses it."""

    def prepare(self, job: Job) -> Prepared:
        """Checks and encodes an input, without yet taking it on. Any thread may call this."""

    def add(self, prepared: Prepared) -> None: ...

    def step(self) -> PassReport:
        """Runs one bounded pass. An input that fails is given its error; nothing is raised."""

    def cut_short(self, job: Job) -> None:
        """Ends the job with what it has, now or within the next steps."""

    def cancel(self, job: Job) -> None: ...

    def close(self) -> None: ...
