"""Decodes images and audio on other threads, a batch or two ahead of the model."""

from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from carpool.jobs.job import Job
from carpool.platform import resources
from carpool.tasks.task import Encoded

_MOST_THREADS = 8


class DecoderPool:
    """Only so far ahead, because a decoded picture is a hundred times its file."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(_MOST_THREADS, resources.cores()), "decode")
        self._waiting: OrderedDict[int, deque[tuple[Job, Callable[[], Encoded]]]] = OrderedDict()
        self._started: dict[Job, Future[Encoded]] = {}

    def add(self, job: Job, encode: Callable[[], Encoded]) -> None:
        self._waiting.setdefault(job.request_id, deque()).append((job, encode))

    def collect(self, wanted: int, ahead: int) -> dict[Job, Future[Encoded]]:
        """Waits for up to `wanted` jobs, and leaves `ahead` more being decoded."""
        while self._waiting and len(self._started) < wanted + ahead:
            request_id, queue = self._waiting.popitem(last=False)  # Callers take turns.
            job, encode = queue.popleft()
            if queue:
                self._waiting[request_id] = queue
            if not job.done:
                self._started[job] = self._threads.submit(encode)
        ready = {job: self._started.pop(job) for job in list(self._started)[:wanted]}
        wait(ready.values())
        return ready

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
