"""What the serving process and its ranks say to each other."""

from dataclasses import dataclass

from carpool.models.checkpoint import Checkpoint
from carpool.plans.forward import Plan
from carpool.plans.sampling import SamplingMetadata
from carpool.settings import Settings


@dataclass(frozen=True)
class LoadShard:
    checkpoint: Checkpoint
    settings: Settings
    max_length: int
    rank: int
    degree: int
    rendezvous: str
    """A file, so that nothing listens for it."""


@dataclass(frozen=True)
class RunPlan:
    plan: Plan
    draws: list[SamplingMetadata]
    """Empty for every rank but the one that samples."""


@dataclass(frozen=True)
class Heartbeat:
    """Answered through a collective, so an answer shows that all ranks are alive and in step."""
