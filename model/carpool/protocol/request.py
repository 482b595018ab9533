"""One caller's request, from its bytes to the last part of its reply."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from carpool.errors import BadRequest, CarpoolError
from carpool.jobs.encoding import to_json
from carpool.jobs.job import Job
from carpool.protocol import routing
from carpool.protocol.dialects.base import Dialect
from carpool.protocol.dialects.openai import OpenAiDialect
from carpool.protocol.hooks import Hooks
from carpool.protocol.wire import NOTHING_YET, RawRequest, Reply, decode_body
from carpool.settings import Settings

log = logging.getLogger(__name__)

request_ids = itertools.count(1)


class AnyRequest(Protocol):
    request_id: int

    @property
    def jobs(self) -> Sequence[Job]: ...

    def reply(self, jobs: Sequence[Job]) -> Reply: ...


@dataclass(frozen=True)
class Context:
    """What reading a request needs from the service."""

    settings: Settings
    hooks: Hooks
    check_count: Callable[[int], None]
    """Refuses too many inputs, before each has been made into a job."""
    on_error: Callable[[CarpoolError], None]


class Request:
    """Never raises: a body that cannot be read is a request with no jobs and an error to send."""

    def __init__(self, raw: RawRequest, context: Context, part_of: int | None = None) -> None:
        """A data set's records are requests too, under the caller that they are `part_of`."""
        self.request_id = part_of or next(request_ids)
        self.jobs: list[Job] = []
        self._hooks = hooks = context.hooks
        self._on_error = context.on_error
        self._body: object = None
        self._dialect: Dialect | CarpoolError
        self._stream_began = False
        self._tokens_sent: Counter[tuple[int, int]] = Counter()
        self._jobs_sent: set[int] = set()
        try:
            self._body = decode_body(raw)
            body = hooks.before(self._body)
            context.check_count(routing.count_inputs(body))
            self._dialect = routing.read(body, context.settings, raw.accept)
            if self._dialect.stream and part_of:
                raise BadRequest("a record cannot ask for a stream")
            if self._dialect.stream and hooks.postprocess:
                raise BadRequest("stream is not available: postprocess needs the whole reply")
        except Exception as error:
            self._dialect = self._own_fault(error)
            return
        self.jobs = self._dialect.jobs
        for index, job in enumerate(self.jobs):
            job.request_id, job.index = self.request_id, index

    def reply(self, jobs: Sequence[Job]) -> Reply:
        """What there is to send since the last call, given this request's jobs as they stand."""
        dialect = self._dialect
        if isinstance(dialect, CarpoolError):
            return self._refusal(dialect)
        if not self._stream_began and (error := request_error(jobs)):
            return self._refusal(error)
        try:
            if dialect.stream:
                return self._stream(dialect, jobs)
            if all(job.done for job in jobs):
                return Reply(self._hooks.after(dialect.whole(jobs), self._body))
        except Exception as error:
            return self._refusal(self._own_fault(error))
        return NOTHING_YET

    def _stream(self, dialect: Dialect, jobs: Sequence[Job]) -> Reply:
        # The status stays open until there is a token to send.
        if not self._stream_began and not any(a.tokens for job in jobs for a in job.answers):
            return NOTHING_YET
        self._stream_began = True
        chunks: list[object] = []
        for job in jobs:
            if job.index in self._jobs_sent:
                continue
            for number, answer in enumerate(job.answers):
                for position in range(self._tokens_sent[job.index, number], len(answer.tokens)):
                    chunks += dialect.token_chunks(job, number, position)
                    self._tokens_sent[job.index, number] += 1
            if job.error:
                chunks.append(dialect.error_chunk(job, job.error))
            if job.done:
                self._jobs_sent.add(job.index)
        last = len(self._jobs_sent) == len(jobs)
        body = "".join(map(dialect.frame, chunks)) + (dialect.closing(jobs) if last else "")
        return Reply(body, dialect.stream_type, last)

    def _refusal(self, error: CarpoolError) -> Reply:
        if routing.is_openai(self._body):
            return Reply(to_json(OpenAiDialect.error(error)), error=error)
        return Reply.refusal(error)

    def _own_fault(self, error: Exception) -> CarpoolError:
        """An error that belongs to the request as a whole, not to one of its jobs."""
        if not isinstance(error, CarpoolError):
            log.error("A request could not be handled", exc_info=error)
            error = CarpoolError("the request could not be handled; see the server's log")
        self._on_error(error)
        return error


class Refused:
    """A request that was turned away unread."""

    jobs: Sequence[Job] = ()

    def __init__(self, error: CarpoolError, part_of: int | None = None) -> None:
        self.request_id = part_of or next(request_ids)
        self._error = error

    def reply(self, jobs: Sequence[Job]) -> Reply:
        return Reply.refusal(self._error)


def flatten(requests: Iterable[AnyRequest]) -> tuple[list[Job], list[int]]:
    """All the requests' jobs in one list, and the offsets at which to cut it apart again."""
    jobs: list[Job] = []
    offsets = [0]
    for request in requests:
        jobs += request.jobs
        offsets.append(len(jobs))
    return jobs, offsets


def request_error(jobs: Sequence[Job]) -> CarpoolError | None:
    """A request none of whose inputs can be answered fails as a whole, with its first error."""
    return jobs[0].error if all(job.error for job in jobs) else None
