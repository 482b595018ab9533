"""What an engine needs from whatever runs its plans."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from carpool.batching.plans import Candidates, Draw, Plan
from carpool.generation.runners.sampler import sample


@dataclass(frozen=True)
class Traits:
    packed: bool
    may_pad: bool
    max_rows: int
    max_tokens: int
    kv_tokens: int
    resident_tokens: int
    """KV tokens that may be kept in memory for the sake of the prefix cache alone."""
    summary: str


class Runner(Protocol):
    traits: Traits

    @property
    def fault(self) -> str | None: ...

    def run(self, plan: Plan, draws: list[Draw]) -> list[Candidates]: ...

    def close(self) -> None: ...


class PlannedModel(Protocol):
    def logits(self, plan: Any) -> torch.Tensor:
        """One row for each row that the plan samples."""


@dataclass
class LocalRunner:
    model: PlannedModel
    traits: Traits
    fault: str | None = None

    @torch.inference_mode()
    def run(self, plan: Plan, draws: list[Draw]) -> list[Candidates]:
        logits = self.model.logits(plan)
        return sample(logits, draws) if draws else []

    def close(self) -> None:
        """There is nothing to stop."""
