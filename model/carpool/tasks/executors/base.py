"""What the one-pass engine needs from whatever runs its rows."""

from typing import Any, Protocol

from carpool.scheduler.one_pass import EncodedRow
from carpool.scheduler.shapes import ShapeCosts


class Executor(Protocol):
    on_gpu: bool
    may_pad: bool
    costs: ShapeCosts | None
    """Set if only some shapes can run."""
    replicas: int

    @property
    def summary(self) -> str: ...

    def run(self, items: list[EncodedRow], replica: int) -> list[Any]:
        """One forward pass, and each item's output."""
