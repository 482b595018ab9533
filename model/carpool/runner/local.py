"""Runs plans in this process: one forward pass, and then the sampler."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from carpool.errors import Fault
from carpool.plans.forward import Plan
from carpool.plans.sampling import SampledTokens, SamplingMetadata
from carpool.runner.base import RunnerInfo, RunnerLost
from carpool.runner.sampler import sample


class PlannedModel(Protocol):
    def logits(self, plan: Any) -> torch.Tensor:
        """One row for each row that the plan samples."""


@torch.inference_mode()
def run_plan(
    model: PlannedModel, plan: Plan, draws: list[SamplingMetadata], natively: bool = False
) -> list[SampledTokens]:
    logits = model.logits(plan)
    return sample(logits, draws, natively) if draws else []


@dataclass
class LocalRunner:
    model: PlannedModel
    info: RunnerInfo
    fault: Fault | None = None
    restarts: int = 0

    def run(self, plan: Plan, draws: list[SamplingMetadata]) -> list[SampledTokens]:
        try:
            return run_plan(self.model, plan, draws, "native_kernels" in self.info.speedups)
        except Exception:
            self._check_device()
            raise

    def close(self) -> None:
        """There is nothing to stop."""

    def _check_device(self) -> None:
        """After some CUDA errors, nothing works again until the process is replaced."""
        if self.info.device == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                self.fault = Fault("the GPU has failed; see the server's log", is_final=True)
                raise RunnerLost(self.fault.reason) from error
