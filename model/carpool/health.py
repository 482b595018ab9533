"""What a health check reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """Why an engine cannot serve. A host exits on a final one, so that it is replaced."""

    reason: str
    is_final: bool = False
