"""Finds the input that made a pass fail, so that no other pays for it."""

import logging
from collections.abc import Collection

from carpool.errors import CarpoolError, TooBig
from carpool.plans.sampling import NOT_FINITE
from carpool.platform.devices import is_out_of_memory
from carpool.runner.base import RunnerLost
from carpool.scheduler.backoff import BatchLimits, LimitBackoff
from carpool.scheduler.base import Scheduler, SchedulerOutput
from carpool.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

Failures = dict[Sequence, Exception]


def as_input_error(error: Exception) -> CarpoolError:
    """What a caller may be told. An unexpected error's own text goes only to the log."""
    if isinstance(error, CarpoolError):
        return error
    log.error("An input failed", exc_info=error)
    return CarpoolError(f"generation raised {type(error).__name__}; see the server's log")


class FaultIsolator:
    """The engine's recovery from exceptions, NaN and running out of memory.

    A sequence is failed only if it fails in a pass of its own. The others keep their KV.
    """

    def __init__(self, scheduler: Scheduler, sequences: Collection[Sequence]) -> None:
        """`sequences` is a live view of all that the engine has."""
        self._scheduler = scheduler
        self._sequences = sequences
        self._backoff = LimitBackoff(self._limits)
        self.limits_before: dict[Sequence, BatchLimits] = {}
        """For those that were in a pass that ran out of memory, the limits until then."""

    def set_limits(self, limits: BatchLimits) -> None:
        self._apply(limits)
        self._backoff = LimitBackoff(limits)

    def after_good_pass(self) -> None:
        self._apply(self._backoff.after_good_pass(self._limits))

    def after_token(self, sequence: Sequence) -> None:
        """A sequence that has gained a token was not the cause of any earlier fault."""
        self.forget(sequence)
        if sequence.is_suspect:
            self._scheduler.clear_suspicion(sequence)

    def forget(self, sequence: Sequence) -> None:
        self.limits_before.pop(sequence, None)

    def after_error(self, output: SchedulerOutput, error: Exception, had_drafts: bool) -> Failures:
        """Arranges the retry of a pass that raised, and returns the sequences to fail."""
        if isinstance(error, RunnerLost):
            return self._after_lost_runner(output, error)
        self._scheduler.roll_back(output)
        sequences = list(output.num_scheduled_tokens)
        if had_drafts:  # They may be the cause, and the retry goes without them.
            log.warning("A pass with draft tokens raised %s", type(error).__name__)
            return {}
        if is_out_of_memory(error):
            return self._after_out_of_memory(output)
        if len(sequences) == 1:
            return {sequences[0]: error}
        log.warning("A pass raised %s; trying its inputs one by one", type(error).__name__)
        for sequence in sequences:
            sequence.is_suspect = True
        return {}

    def after_nan(self, sequence: Sequence) -> Failures:
        """The NaN may have come from a shared prefix or a neighbour, so it gets a try without."""
        self._scheduler.discard_kv(sequence)
        if not sequence.reuses_prefixes:
            return {sequence: CarpoolError(NOT_FINITE)}
        sequence.is_suspect, sequence.reuses_prefixes = True, False
        return {}

    def _after_out_of_memory(self, output: SchedulerOutput) -> Failures:
        for sequence in output.num_scheduled_tokens:
            self.limits_before.setdefault(sequence, self._limits)
        if self._scheduler.shrink(output):
            self._backoff.note_out_of_memory()
            log.warning(
                "Out of memory; passes now hold at most %d rows and %d tokens", *self._limits
            )
            return {}
        # It was this input and not the batch, so the others get their limits back.
        (sequence,) = output.num_scheduled_tokens
        self._apply(self.limits_before[sequence])
        return {sequence: TooBig("the input does not fit in memory even by itself; shorten it")}

    def _after_lost_runner(self, output: SchedulerOutput, lost: RunnerLost) -> Failures:
        """A restart can take minutes, so callers are told now and can go elsewhere."""
        if lost.__cause__ and is_out_of_memory(lost.__cause__):
            self._scheduler.shrink(output)
            self._backoff.note_out_of_memory()
        self._scheduler.reset()
        return dict.fromkeys(self._sequences, lost)

    @property
    def _limits(self) -> BatchLimits:
        return BatchLimits(self._scheduler.max_rows, self._scheduler.max_tokens)

    def _apply(self, limits: BatchLimits) -> None:
        self._scheduler.max_rows, self._scheduler.max_tokens = limits
