"""Decodes images and audio on other threads, a batch or two ahead of the model."""

import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor

from carpool.jobs.job import Job
from carpool.platform import resources
from carpool.tasks.task import Encoded

_MAX_THREADS_PER_REQUEST = 8
# A step waits this long for a fuller batch, and longer if there is nobody else to keep waiting.
_SHARED_WAIT_SECONDS = 0.02
_LONE_WAIT_SECONDS = 0.2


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
            is_lone = len(self._uncollected) == 1 and wanted >= self._max_ahead // 2
            self._changed.wait_for(
                lambda: len(self._decoded) >= wanted or not self._running,
                _LONE_WAIT_SECONDS if is_lone else _SHARED_WAIT_SECONDS,
            )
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
