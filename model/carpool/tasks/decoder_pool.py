"""Decodes images and audio on other threads, a batch or two ahead of the model."""

import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor

from carpool.jobs.job import Job
from carpool.platform import resources
from carpool.tasks.task import Encoded

_MAX_THREADS_PER_REQUEST = 8
# A step waits for a fuller batch while files keep being decoded, but only so long in all.
_NEXT_FILE_SECONDS = 0.1
_FULLER_BATCH_SECONDS = 0.2
# With nothing decoded yet, it returns this soon, so that new requests are taken in.
_POLL_SECONDS = 0.02


class DecoderPool:
    """Threads that decode media, with requests taking turns.

    It goes only so far ahead, because a decoded picture is a hundred times the size of its file.
    """

    def __init__(self, max_ahead: int) -> None:
        self._max_ahead = max_ahead
        self._threads_per_request = min(_MAX_THREADS_PER_REQUEST, resources.cores())
        # With a thread to spare, one request's slow files cannot make another's wait.
        self._num_threads = self._threads_per_request + 1
        self._threads = ThreadPoolExecutor(self._num_threads, "decode")
        self._changed = threading.Condition()
        self._waiting: OrderedDict[int, deque[tuple[Job, Callable[[], Encoded]]]] = OrderedDict()
        self._running: Counter[int] = Counter()
        self._uncollected: Counter[int] = Counter()
        self._decoded: dict[Job, Encoded | Exception] = {}

    def add(self, job: Job, encode: Callable[[], Encoded]) -> None:
        with self._changed:
            self._waiting.setdefault(job.request_id, deque()).append((job, encode))

    def collect(self, wanted: int, served: Container[int]) -> dict[Job, Encoded | Exception]:
        """Returns up to `wanted` decoded jobs, and one more for each request not yet `served`."""
        with self._changed:
            self._start_more()
            self._wait_for_batch(wanted)
            taken: dict[Job, Encoded | Exception] = {}
            seen = set()
            for job in list(self._decoded):
                is_first = job.request_id not in served and job.request_id not in seen
                if len(taken) < wanted or is_first:
                    taken[job] = self._decoded.pop(job)
                    seen.add(job.request_id)
            self._uncollected -= Counter(job.request_id for job in taken)
            self._start_more()
            return taken

    def close(self) -> None:
        with self._changed:
            self._waiting.clear()
        self._threads.shutdown()

    def _wait_for_batch(self, wanted: int) -> None:
        def is_complete() -> bool:
            return len(self._decoded) >= wanted or not self._running

        if not self._changed.wait_for(lambda: self._decoded or is_complete(), _POLL_SECONDS):
            return
        deadline = time.monotonic() + _FULLER_BATCH_SECONDS
        while not is_complete() and (seconds_left := deadline - time.monotonic()) > 0:
            if not self._changed.wait(min(seconds_left, _NEXT_FILE_SECONDS)):
                return

    def _start_more(self) -> None:
        while self._running.total() < self._num_threads:
            request_id = next(filter(self._may_start, self._waiting), None)
            if request_id is None:
                return
            queue = self._waiting.pop(request_id)
            job, encode = queue.popleft()
            if queue:
                self._waiting[request_id] = queue
            if not job.done:
                self._running[request_id] += 1
                self._uncollected[request_id] += 1
                self._threads.submit(self._decode, job, encode)

    def _may_start(self, request_id: int) -> bool:
        if self._running[request_id] >= self._threads_per_request:
            return False
        return request_id not in self._uncollected or self._uncollected.total() < self._max_ahead

    def _decode(self, job: Job, encode: Callable[[], Encoded]) -> None:
        outcome: Encoded | Exception
        try:
            outcome = encode()
        except Exception as error:
            outcome = error
        with self._changed:
            self._decoded[job] = outcome
            self._running -= Counter([job.request_id])
            self._start_more()
            self._changed.notify()
