"""The one synchronous core under every host: `submit`, `step` and `cancel`."""

import logging
import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from carpool.engine import Engine
from carpool.errors import Cancelled, CarpoolError, Overloaded, TooBig, Unavailable
from carpool.jobs.job import Job
from carpool.protocol.hooks import Hooks
from carpool.protocol.request import AnyRequest, Context, Refused, Request
from carpool.protocol.wire import RawRequest, is_data_set
from carpool.service.admission import Admission, Reservation
from carpool.service.data_sets import DataSet
from carpool.service.metrics import Metrics
from carpool.service.read_ahead import WINDOW_BATCHES
from carpool.settings import Settings

log = logging.getLogger(__name__)


class Service:
    """An engine with its admission and metrics. A host calls it from one thread."""

    def __init__(self, engine: Engine[Any], settings: Settings, hooks: Hooks) -> None:
        self.engine = engine
        self.settings = settings
        self.admission = Admission(settings, engine.max_rows)
        self.metrics = Metrics(self.admission, engine)
        self._context = Context(settings, hooks, self.admission.check_count, self.metrics.error)
        self._open: set[Job] = set()
        self._deadlines: dict[Job, float] = {}
        self.data_sets: list[DataSet] = []

    @classmethod
    def load(cls, settings: Settings, bundle: Path | None = None) -> "Service":
        from carpool.service.engines import load_engine

        hooks = Hooks.load(bundle)
        return cls(*load_engine(settings), hooks)

    @property
    def busy(self) -> bool:
        return bool(self._open or self.data_sets)

    @property
    def has_work(self) -> bool:
        """Unlike `busy`, false while data sets only wait for their bytes."""
        return bool(self._open)

    def parse(self, raw: RawRequest, reservation: Reservation | None = None) -> AnyRequest:
        """Reads a request. A server passes the place that it has reserved for it."""
        if is_data_set(raw.content_type):
            return self._open_data_set(raw, reservation)
        request = Request(raw, self._context)
        if reservation:
            self.admission.attach(reservation, request.request_id)
        return request

    def submit(self, jobs: Iterable[Job], bounded: bool = True) -> None:
        """Takes the jobs it has not seen yet. One that cannot run is given its error at once."""
        fresh = (job for job in jobs if not job.submitted)
        for _, of_one_request in groupby(fresh, key=lambda job: job.request_id):
            self._submit_request(list(of_one_request), bounded)

    def step(self) -> list[Job]:
        """Runs one bounded forward pass, and returns the jobs that gained a token or ended."""
        self._feed_data_sets()
        changed = self._end_overdue()
        if self._open:
            started = time.monotonic()
            report = self.engine.step()
            for job in report.tokens:
                job.peak_batch_size = max(job.peak_batch_size, len(report.tokens))
                if job.queue_ms is None:
                    job.queue_ms = round((started - job.arrived) * 1000, 3)
                    self.admission.start(job)
            if report.tokens:
                self.metrics.step(report, started)
            for job in report.changed:
                if job.done:
                    self._close(job)
            changed += report.changed
        self.metrics.tick()
        return changed

    def cancel(self, job: Job, error: CarpoolError | None = None) -> None:
        """Frees the job's rows. Without an error of the host's own, its caller has left."""
        if job in self._open:
            self.engine.cancel(job)
            job.error = error or Cancelled("the request was cancelled")
            self._close(job)

    def drop(self, request: AnyRequest, error: CarpoolError | None = None) -> None:
        """Cancels whatever is left of a request."""
        for job in request.window.open_jobs if isinstance(request, DataSet) else request.jobs:
            self.cancel(job, error)
        if isinstance(request, DataSet) and request in self.data_sets:
            self.data_sets.remove(request)
            if error:
                request.abandon(error)

    def close(self) -> None:
        for job in list(self._open):
            self.cancel(job, Unavailable("the server is shutting down"))
        self.engine.close()

    def _open_data_set(self, raw: RawRequest, reservation: Reservation | None) -> AnyRequest:
        """A data set is let in once, with room for a window, and is never refused midway."""
        window = min(WINDOW_BATCHES * self.engine.max_rows, self.admission.max_rows // 4 or 1)
        promised = sum(other.window.room for other in self.data_sets)
        try:
            data_set = DataSet(raw, self._context, window)
            if reservation:
                self.admission.attach(reservation, data_set.request_id)
            self.admission.check_rows(data_set.rows, promised)
            self.admission.check_request(data_set.request_id)
        except CarpoolError as error:
            self.metrics.error(error)
            return Refused(error)
        self.data_sets.append(data_set)
        return data_set

    def _feed_data_sets(self) -> None:
        for data_set in self.data_sets:
            for jobs in data_set.advance():
                self._submit_request(jobs, bounded=len(jobs) > self.engine.max_rows)
        self.data_sets = [data_set for data_set in self.data_sets if not data_set.window.done]

    def _submit_request(self, jobs: Sequence[Job], bounded: bool) -> None:
        try:
            prepared = self._prepare(jobs, bounded)
        except (Overloaded, TooBig) as refusal:
            prepared = {}
            for job in jobs:
                job.error = refusal
        for job in jobs:
            job.submitted = True
            if job.error:
                self.metrics.error(job.error)
                continue
            self.engine.add(prepared[job])
            self.admission.enter(job)
            self._open.add(job)
            if job.parameters.deadline_ms:
                self._deadlines[job] = job.arrived + job.parameters.deadline_ms / 1000

    def _prepare(self, jobs: Sequence[Job], bounded: bool) -> dict[Job, object]:
        runnable = [job for job in jobs if not job.error]
        if bounded:
            self.admission.check_inputs(runnable)
        prepared, tokens = {}, 0
        for job in runnable:
            try:
                prepared[job] = self.engine.prepare(job)
                tokens += job.prompt_tokens
            except CarpoolError as error:
                job.error = error
            except Exception:
                log.exception("An input could not be prepared")
                job.error = CarpoolError("the input could not be prepared; see the server's log")
            if bounded:
                self.admission.check_size(tokens)
        if bounded:
            self.admission.check_tokens(tokens)
        return prepared

    def _end_overdue(self) -> list[Job]:
        now = time.monotonic()
        overdue = [job for job, deadline in self._deadlines.items() if deadline <= now]
        for job in overdue:
            self.engine.cut_short(job)
            self._close(job)
        return overdue

    def _close(self, job: Job) -> None:
        self._open.remove(job)
        self._deadlines.pop(job, None)
        self.admission.leave(job)
        self.metrics.finish(job)
