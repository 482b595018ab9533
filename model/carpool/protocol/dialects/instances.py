"""TorchServe's envelope: `{"instances": [...]}` in, `{"predictions": [...]}` out."""

from collections.abc import Callable, Sequence
from typing import Any

from carpool.errors import BadRequest
from carpool.jobs.fields import Fields
from carpool.jobs.job import Job
from carpool.protocol.dialects.base import Dialect


class InstancesBody(Fields):
    """The fields of TorchServe's envelope."""

    instances: list[Any]
    parameters: Any = None


class InstancesDialect(Dialect):
    """A dialect that wraps the `inputs` dialect of the model's task in TorchServe's envelope."""

    def __init__(self, body: object, read_inputs: Callable[[dict[str, object]], Dialect]) -> None:
        fields = InstancesBody.parse(body)
        if not fields.instances:
            raise BadRequest("instances is an empty list; send at least one")
        items = [_unwrap(instance) for instance in fields.instances]
        self._inner = read_inputs({"inputs": items, "parameters": fields.parameters})
        self.jobs = self._inner.jobs

    def whole(self, jobs: Sequence[Job]) -> object:
        return {"predictions": self._inner.whole(jobs)}


def _unwrap(instance: object) -> object:
    """TorchServe's handlers find an instance under `data` or `body`."""
    if isinstance(instance, dict) and list(instance) in (["data"], ["body"]):
        return next(iter(instance.values()))
    return instance
