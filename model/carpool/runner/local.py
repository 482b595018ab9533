"""Runs plans in this process: one forward pass, and then the sampler."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from carpool.errors import Fault
from carpool.plans.forward import Plan
from carpool.plans.sampling import SampledTokens, SamplingMetadata
from carpool.platform.devices import device_fault
from carpool.runner.base import RunnerInfo, RunnerLost
from carpool.runner.sampler import sample


class PlannedModel(Protocol):
    """A model that takes plans: a `PackedModel` or a `PaddedModel`."""

    def logits(self, plan: Any) -> torch.Tensor:
        """Returns one row for each row that the plan samples."""


@torch.inference_mode()
def run_plan(
    model: PlannedModel, plan: Plan, sampling: list[SamplingMetadata], natively: bool = False
) -> list[SampledTokens]:
    logits = model.logits(plan)
    return sample(logits, sampling, natively) if sampling else []


@dataclass
class LocalRunner:
    """A runner on one device. Each tensor-parallel rank has one for its shard."""

    model: PlannedModel
    info: RunnerInfo
    fault: Fault | None = None
    restarts: int = 0

    def run(self, plan: Plan, sampling: list[SamplingMetadata]) -> list[SampledTokens]:
        try:
            return run_plan(self.model, plan, sampling, "native_kernels" in self.info.speedups)
        except Exception as error:
            self.fault = device_fault(on_gpu=self.info.device == "cuda")
            if self.fault:
                raise RunnerLost(self.fault.reason) from error
            raise

    def close(self) -> None:
        """There is nothing to stop."""
