"""What the serving process and its ranks say to each other."""

from dataclasses import dataclass

from carpool.batching.plans import Draw, Plan
from carpool.checkpoints.checkpoint import Checkpoint
from carpool.settings import Settings


@dataclass(frozen=True)
class Load:
    checkpoint: Checkpoint
    settings: Settings
    max_length: int
    rank: int
    degree: int
    rendezvous: str
    """A file, so that nothing listens for it."""


@dataclass(frozen=True)
class Run:
    plan: Plan
    draws: list[Draw]
    """Empty for every rank but the one that samples."""


@dataclass(frozen=True)
class RollCall:
    """Answered through a collective, so an answer shows that all ranks are alive and in step."""
