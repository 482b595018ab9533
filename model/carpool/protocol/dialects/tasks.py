"""Bodies for models that answer in one pass. The task itself checks each input and its options."""

from collections.abc import Sequence

from carpool.errors import BadRequest
from carpool.jobs.job import Job
from carpool.jobs.parameters import Parameters
from carpool.protocol.dialects.base import Dialect
from carpool.protocol.dialects.inputs import InputsBody

_NO_PARAMETERS = Parameters.parse({})


def task_job(item: object, options: object) -> Job:
    return Job(item, _NO_PARAMETERS, options={} if options is None else options)


class TaskDialect(Dialect):
    """The dialect of `inputs` bodies for a one-pass task."""

    def __init__(self, body: object) -> None:
        fields = InputsBody.parse(body)
        if fields.stream:
            raise BadRequest("stream is only for models that generate text")
        self._is_list = isinstance(fields.inputs, list)
        self.jobs = [task_job(item, options) for item, options in fields.pairs()]

    def result(self, job: Job) -> object:
        return job.error.as_json() if job.error else job.result

    def whole(self, jobs: Sequence[Job]) -> object:
        return [self.result(job) for job in jobs] if self._is_list else self.result(jobs[0])
