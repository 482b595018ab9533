"""The bounds on waiting work. A request is let in whole or not at all."""

from collections import Counter
from collections.abc import Sequence

from carpool.errors import Overloaded, TooBig
from carpool.jobs.job import Job
from carpool.settings import Settings


class Admission:
    def __init__(self, settings: Settings, batch_rows: int) -> None:
        self._settings = settings
        self.max_rows = batch_rows + settings.max_queued_inputs
        self._open_rows = 0
        self._open_by_request: Counter[int] = Counter()
        self._waiting: set[Job] = set()
        self.waiting_tokens = 0

    @property
    def waiting_inputs(self) -> int:
        return len(self._waiting)

    def check_inputs(self, jobs: Sequence[Job]) -> None:
        """The part of the check that needs no tokenising, so that a refusal is quick."""
        self.check_rows(sum(job.parameters.rows for job in jobs))

    def check_rows(self, rows: int, promised: int = 0) -> None:
        _check(rows, self._open_rows + promised, self.max_rows, "inputs", "max_queued_inputs")
        check_requests(len(self._open_by_request), self._settings)

    def check_count(self, inputs: int) -> None:
        """Whether a request with this many inputs could be let in, even to an idle server."""
        _check(inputs, 0, self.max_rows, "inputs", "max_queued_inputs")

    def check_size(self, tokens: int) -> None:
        """Whether a request with this many tokens could be let in, even to an idle server."""
        _check(tokens, 0, self._settings.max_queued_tokens, "prompt tokens", "max_queued_tokens")

    def check_tokens(self, tokens: int) -> None:
        limit = self._settings.max_queued_tokens
        _check(tokens, self.waiting_tokens, limit, "prompt tokens", "max_queued_tokens")

    def enter(self, job: Job) -> None:
        self._open_rows += job.parameters.rows
        self._open_by_request[job.request_id] += 1
        self._waiting.add(job)
        self.waiting_tokens += job.prompt_tokens

    def start(self, job: Job) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
            self.waiting_tokens -= job.prompt_tokens

    def leave(self, job: Job) -> None:
        self.start(job)
        self._open_rows -= job.parameters.rows
        self._open_by_request[job.request_id] -= 1
        if not self._open_by_request[job.request_id]:
            del self._open_by_request[job.request_id]


def check_requests(already_open: int, settings: Settings) -> None:
    _check(1, already_open, settings.max_requests, "requests", "max_requests")


def _check(asked: int, taken: int, limit: int, unit: str, setting: str) -> None:
    if asked > limit:
        raise TooBig(f"the request has more than {limit} {unit} ({setting}); send it in parts")
    if taken + asked > limit:
        raise Overloaded(f"the server holds {taken} of at most {limit} {unit} ({setting}); retry")
