"""Decides how many passes one call of `handle()` runs in rolling mode."""

import time
from collections.abc import Callable

from carpool.service.service import Service

MAX_STEPS_PER_CALL = 4
_BUSY_ENOUGH = 0.94


class Pacer:
    """One step a call, unless the device would then wait for DJL's round trip.

    The round trip grows with the open requests. Where it outlasts the pass that is in flight,
    several steps share it, and a stream gets their tokens together.
    """

    def __init__(self, service: Service, clock: Callable[[], float] = time.monotonic) -> None:
        self._service = service
        self._clock = clock
        self._left_at = clock()

    def run_steps(self) -> None:
        before = self._service.overlapped_seconds
        for _ in range(MAX_STEPS_PER_CALL):
            self._service.step()
            busy = self._service.overlapped_seconds - before
            is_starved = 0 < busy < _BUSY_ENOUGH * (self._clock() - self._left_at)
            if not (is_starved and self._service.has_work):
                break
        self._left_at = self._clock()
