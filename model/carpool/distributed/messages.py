"""What the serving process and its ranks say to each other."""

from dataclasses import dataclass

from carpool.models.checkpoint import Checkpoint
from carpool.plans.forward import Plan
from carpool.plans.sampling import SamplingMetadata
from carpool.settings import Settings


@dataclass(frozen=True)
class LoadShard:
    """The first message: which model to load, and which share of it."""

    checkpoint: Checkpoint
    settings: Settings
    max_length: int
    rank: int
    degree: int
    rendezvous: str
    """The ranks meet through this file, so that no port has to be opened."""


@dataclass(frozen=True)
class RunPlan:
    """One forward pass."""

    plan: Plan
    sampling: list[SamplingMetadata]
    """It is empty for every rank but the one that samples."""


@dataclass(frozen=True)
class Heartbeat:
    """A health check. Ranks answer it through a collective, which shows that they are in step."""
