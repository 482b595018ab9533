"""What an engine needs from whatever runs its plans."""

from dataclasses import dataclass, replace
from typing import Protocol

from carpool.errors import Fault, Unavailable
from carpool.plans.forward import Plan
from carpool.plans.sampling import SampledTokens, SamplingMetadata

_IMPLIED = ("packing", "quantize")


class RunnerLost(Unavailable):
    """The runner has lost its state, and can run nothing for now."""


@dataclass(frozen=True)
class RunnerInfo:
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

    def using(self, names: list[str]) -> "RunnerInfo":
        return replace(self, speedups=tuple(name for name in names if name not in _IMPLIED))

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
    info: RunnerInfo
    restarts: int

    @property
    def fault(self) -> Fault | None: ...

    def run(self, plan: Plan, draws: list[SamplingMetadata]) -> list[SampledTokens]: ...

    def close(self) -> None: ...
