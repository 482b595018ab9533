"""Finds which sequence made a pass fail, by giving each suspect its next token alone."""

from carpool.scheduler.base import Scheduler
from carpool.scheduler.sequence import Sequence


class FaultIsolator:
    """Sequences enter and leave the scheduler through here, so that they can be held outside."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.on_trial: Sequence | None = None
        self._suspects: dict[Sequence, None] = {}
        self._held: dict[Sequence, None] = {}

    def add(self, sequence: Sequence) -> None:
        if self.on_trial:
            self._held[sequence] = None
        else:
            self._scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._suspects.pop(sequence, None)
        if sequence in self._held:
            del self._held[sequence]
            return
        self._scheduler.remove(sequence)
        if sequence is self.on_trial:
            self._try_next()

    def restart(self, suspects: list[Sequence]) -> None:
        """Drops all that was computed. The others wait until the suspects have been tried."""
        if self.on_trial:  # Its trial has not come to an end.
            suspects = [self.on_trial, *suspects]
        self._held = dict.fromkeys(self._scheduler.drain()) | self._held
        self._suspects = dict.fromkeys(suspects) | self._suspects
        self._try_next()

    def acquit(self, sequence: Sequence) -> None:
        """Called for each sequence that has gained a token."""
        if sequence is self.on_trial:
            self._scheduler.remove(sequence)
            self._held = {sequence: None} | self._held
            self._try_next()

    def _try_next(self) -> None:
        self.on_trial = next(iter(self._suspects), None)
        if self.on_trial:
            del self._suspects[self.on_trial], self._held[self.on_trial]
            self._scheduler.add(self.on_trial)
            return
        for sequence in self._held:
            self._scheduler.add(sequence)
        self._held.clear()
