"""What an engine needs from whatever runs its plans."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from carpool.batching.blocks import BLOCK_SIZE, BlockPool
from carpool.batching.packed import PackedScheduler
from carpool.batching.padded import PaddedScheduler
from carpool.batching.plans import Candidates, Draw, Plan
from carpool.batching.scheduler import Scheduler
from carpool.errors import Unavailable
from carpool.generation.runners.sampler import sample
from carpool.health import Fault

_IMPLIED = ("packing", "quantize")


class RunnerLost(Unavailable):
    """The runner has lost its state, and can run nothing for now."""


@dataclass(frozen=True)
class Traits:
    packed: bool
    may_pad: bool
    max_rows: int
    max_tokens: int
    kv_tokens: int
    resident_tokens: int
    """KV tokens that may be kept in memory for the sake of the prefix cache alone."""
    kv_bytes_per_token: int
    weight_bytes: tuple[int, ...]
    """For each rank, as loaded."""
    device: str
    dtype: str
    speedups: tuple[str, ...] = ()

    def using(self, names: list[str]) -> "Traits":
        return replace(self, speedups=tuple(name for name in names if name not in _IMPLIED))

    def scheduler(self, max_length: int, reuse_prefixes: bool) -> Scheduler:
        if not self.packed:
            return PaddedScheduler(
                self.kv_tokens, self.max_rows, self.max_tokens, max_length, self.may_pad
            )
        pool = BlockPool(
            self.kv_tokens // BLOCK_SIZE, self.resident_tokens // BLOCK_SIZE, reuse_prefixes
        )
        return PackedScheduler(pool, self.max_rows, self.max_tokens)

    @property
    def summary(self) -> str:
        ranks = len(self.weight_bytes)
        return (
            f"{'packed' if self.packed else 'padded'} on "
            + (f"{ranks} {self.device} ranks" if ranks > 1 else self.device)
            + f" in {self.dtype}"
            + (f" with {', '.join(self.speedups)}" if self.speedups else "")
        )


class Runner(Protocol):
    traits: Traits
    restarts: int

    @property
    def fault(self) -> Fault | None: ...

    def run(self, plan: Plan, draws: list[Draw]) -> list[Candidates]: ...

    def close(self) -> None: ...


class PlannedModel(Protocol):
    def logits(self, plan: Any) -> torch.Tensor:
        """One row for each row that the plan samples."""


@torch.inference_mode()
def run_plan(
    model: PlannedModel, plan: Plan, draws: list[Draw], natively: bool = False
) -> list[Candidates]:
    logits = model.logits(plan)
    return sample(logits, draws, natively) if draws else []


@dataclass
class LocalRunner:
    model: PlannedModel
    traits: Traits
    fault: Fault | None = None
    restarts: int = 0

    def run(self, plan: Plan, draws: list[Draw]) -> list[Candidates]:
        try:
            return run_plan(self.model, plan, draws, "native_kernels" in self.traits.speedups)
        except Exception:
            self._check_device()
            raise

    def close(self) -> None:
        """There is nothing to stop."""

    def _check_device(self) -> None:
        """After some CUDA errors, nothing works again until the process is replaced."""
        if self.traits.device == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                self.fault = Fault("the GPU has failed; see the server's log", is_final=True)
                raise RunnerLost(self.fault.reason) from error
