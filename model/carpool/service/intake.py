"""Runs the slow work on requests beside the passes: parsing, hooks, tokenising and rendering."""

import logging
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Work = Generator[None, None, Result]
"""Work in units. At each `yield` it can be paused or cancelled, and another request has a turn."""

_MAX_THREADS = 4
# If a unit takes longer than this, another thread takes up the other requests' work.
_QUANTUM_SECONDS = 0.002
# A pass gives the GIL up at each tensor operation. While a slow unit is running beside it, Python's
# usual 5 ms wait to get it back would make the pass take seconds.
_SHORT_SWITCH_INTERVAL = 0.0001


@dataclass(eq=False)
class _RequestQueue:
    """One request's work, which runs in order and on one thread at a time."""

    request_id: int
    items: deque[tuple[Work[Any], Callable[[Any], None] | None]] = field(default_factory=deque)
    is_cancelled: bool = False


class Intake:
    """A fair queue of work that advances between passes, for a bounded time.

    Units run on other threads, so that one which overruns goes on beside the next pass instead of
    delaying it. No unit starts during a pass, since it would compete with the model for the GIL.
    The public methods belong to the stepping thread, and so do the callbacks.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[int, _RequestQueue] = {}
        self._ready: OrderedDict[_RequestQueue, None] = OrderedDict()
        self._running_since: dict[_RequestQueue, float] = {}
        self._finished: deque[tuple[_RequestQueue, Callable[[], None] | None]] = deque()
        self._num_threads = 0
        self._open_until = 0.0
        self._usual_switch_interval: float | None = None

    @property
    def busy(self) -> bool:
        return bool(self._queues or self._finished)

    def has_work_for(self, request_id: int) -> bool:
        return request_id in self._queues

    def add(
        self, request_id: int, work: Work[Result], on_done: Callable[[Result], None] | None = None
    ) -> None:
        with self._changed:
            if request_id not in self._queues:
                self._queues[request_id] = queue = _RequestQueue(request_id)
                self._ready[queue] = None
            self._queues[request_id].items.append((work, on_done))

    def cancel(self, request_id: int) -> None:
        """Drops the request's work. A unit that is running goes on, but its result is ignored."""
        with self._changed:
            self._finished = deque(
                (queue, callback)
                for queue, callback in self._finished
                if queue.request_id != request_id
            )
            if queue := self._queues.pop(request_id, None):
                queue.is_cancelled = True
                self._ready.pop(queue, None)

    def close(self) -> None:
        for request_id in list(self._queues):
            self.cancel(request_id)
        self._set_switch_interval(is_short=False)

    def advance(self, seconds: float, is_idle: bool) -> set[int]:
        """Works for up to this long, and returns the requests for which something has finished.

        It waits for a unit from an earlier call only if the engine `is_idle`.
        """
        if self._queues:
            with self._changed:
                self._work_until(time.monotonic() + seconds, is_idle)
        self._set_switch_interval(is_short=bool(self._running_since))
        request_ids = set()
        while self._finished:
            queue, callback = self._finished.popleft()
            request_ids.add(queue.request_id)
            if callback:
                callback()
        return request_ids

    def _work_until(self, deadline: float, is_idle: bool) -> None:
        began = time.monotonic()
        self._open_until = deadline
        while (now := time.monotonic()) < deadline:
            newest_start = max(self._running_since.values(), default=0.0)
            can_start = self._ready and self._num_threads < _MAX_THREADS
            if can_start and (newest_start < began or now - newest_start > _QUANTUM_SECONDS):
                self._num_threads += 1
                first = self._take_turn()
                threading.Thread(target=self._run, args=[first], name="intake", daemon=True).start()
            elif newest_start < began and not (is_idle and self._queues and not self._finished):
                break
            self._changed.wait(min(deadline - now, _QUANTUM_SECONDS))
        self._open_until = 0.0

    def _take_turn(self) -> _RequestQueue:
        queue, _ = self._ready.popitem(last=False)
        self._running_since[queue] = time.monotonic()
        return queue

    def _run(self, queue: _RequestQueue) -> None:
        """Runs units, one request after another, until there are none or the time is up."""
        while True:
            work, on_done = queue.items[0]
            has_ended, callback = True, None
            try:
                next(work)
                has_ended = False
            except StopIteration as stop:
                callback = partial(on_done, stop.value) if on_done else None
            except Exception:
                log.exception("The work on a request raised")
            with self._changed:
                self._end_turn(queue, has_ended, callback)
                if not self._ready or time.monotonic() >= self._open_until:
                    self._num_threads -= 1
                    self._changed.notify()
                    return
                queue = self._take_turn()

    def _end_turn(
        self, queue: _RequestQueue, has_ended: bool, callback: Callable[[], None] | None
    ) -> None:
        del self._running_since[queue]
        if queue.is_cancelled:
            return
        if has_ended:
            queue.items.popleft()
            self._finished.append((queue, callback))
        if queue.items:
            self._ready[queue] = None
        else:
            del self._queues[queue.request_id]

    def _set_switch_interval(self, is_short: bool) -> None:
        if is_short and self._usual_switch_interval is None:
            self._usual_switch_interval = sys.getswitchinterval()
            sys.setswitchinterval(_SHORT_SWITCH_INTERVAL)
        elif not is_short and self._usual_switch_interval is not None:
            sys.setswitchinterval(self._usual_switch_interval)
            self._usual_switch_interval = None


def in_one_unit(function: Callable[[], Result]) -> Work[Result]:
    yield from ()
    return function()


def run_now(work: Work[Result]) -> Result:
    """Does all the work on this thread."""
    while True:
        try:
            next(work)
        except StopIteration as stop:
            result: Result = stop.value
            return result
