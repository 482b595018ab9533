"""Lets the limits of a pass grow back after running out of memory has lowered them."""

from typing import NamedTuple

_FIRST_WAIT_PASSES = 500
_LONGEST_WAIT_PASSES = 32_000


class BatchLimits(NamedTuple):
    """The most rows and tokens in one pass."""

    rows: int
    tokens: int


class LimitBackoff:
    """Doubles lowered limits after a run of good passes, and waits longer if that fails."""

    def __init__(self, ceiling: BatchLimits) -> None:
        self._ceiling = ceiling
        self._wait_passes = _FIRST_WAIT_PASSES
        self._good_passes = 0
        self._has_just_grown = False

    def note_out_of_memory(self) -> None:
        if self._has_just_grown:
            self._wait_passes = min(2 * self._wait_passes, _LONGEST_WAIT_PASSES)
        self._good_passes, self._has_just_grown = 0, False

    def after_good_pass(self, limits: BatchLimits) -> BatchLimits:
        """Returns the limits for the next pass."""
        self._good_passes += 1
        if self._good_passes < self._wait_passes:
            return limits
        grown = BatchLimits(
            min(2 * limits.rows, self._ceiling.rows), min(2 * limits.tokens, self._ceiling.tokens)
        )
        self._good_passes, self._has_just_grown = 0, grown != limits
        return grown
