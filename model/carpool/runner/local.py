"""Runs plans in this process: one forward pass, and then the sampler."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from carpool.errors import Fault
from carpool.plans.forward import Plan
from carpool.plans.sampling import SamplingMetadata
from carpool.platform.devices import DeviceTimer, device_fault, using
from carpool.runner.base import PassResult, RunnerInfo, RunnerLost
from carpool.runner.packed_model import PackedModel
from carpool.runner.penalties import SeenTokens
from carpool.runner.sampler import PendingTokens, SamplerKernel, start_sampling


class PlannedModel(Protocol):
    """A model that takes plans: a `PackedModel` or a `PaddedModel`."""

    def logits(self, plan: Any) -> torch.Tensor:
        """Returns one row for each row that the plan samples."""


class LocalRunner:
    """A runner on one device. Each tensor-parallel rank has one for its shard."""

    def __init__(
        self, model: PlannedModel, info: RunnerInfo, device: torch.device, kernel: SamplerKernel
    ) -> None:
        self.model = model
        self.info = info
        self.fault: Fault | None = None
        self.restarts = 0
        self._device = device
        self._kernel: SamplerKernel = kernel
        self._seen = SeenTokens()
        self._forward: tuple[torch.Tensor, DeviceTimer] | None = None
        self._sampled: tuple[PendingTokens | None, DeviceTimer] | None = None

    def submit(self, plan: Plan) -> None:
        with self._on_device():
            self._forward, timer = None, DeviceTimer(self._device)
            self._forward = self.model.logits(plan), timer

    def submit_sampling(self, sampling: list[SamplingMetadata]) -> None:
        assert self._forward
        (logits, timer), self._forward = self._forward, None
        with self._on_device():
            pending = (
                start_sampling(logits, sampling, self._kernel, self._seen) if sampling else None
            )
            if pending and self.info.is_asynchronous and isinstance(self.model, PackedModel):
                self.model.last_tokens = pending.on_device()
            timer.stop()
            self._sampled = pending, timer

    def collect(self) -> PassResult:
        assert self._sampled
        (pending, timer), self._sampled = self._sampled, None
        with self._on_device():
            seconds = timer.wait()
            return PassResult(pending.read() if pending else [], seconds)

    def close(self) -> None:
        """There is nothing to stop."""

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with using(self._device), torch.inference_mode():
            try:
                yield
            except Exception as error:
                self.fault = device_fault(on_gpu=self._device.type == "cuda")
                if self.fault:
                    raise RunnerLost(self.fault.reason) from error
                raise
