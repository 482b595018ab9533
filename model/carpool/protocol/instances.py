"""TorchServe's envelope: `{"instances": [...]}` in, `{"predictions": [...]}` out."""

import base64
import binascii
from collections.abc import Callable, Sequence
from typing import Any

from carpool.errors import BadRequest
from carpool.jobs import Job
from carpool.protocol.dialect import Dialect
from carpool.protocol.fields import Fields


class InstancesBody(Fields):
    instances: list[Any]
    parameters: Any = None


class InstancesDialect(Dialect):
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


def as_bytes(item: object) -> bytes | None:
    """The content of `{"b64": ...}` or of a raw body. `None` for anything else."""
    match item:
        case bytes():
            return item
        case {"b64": str() as encoded, **others} if not others:
            try:
                return base64.b64decode("".join(encoded.split()), validate=True)
            except (binascii.Error, ValueError) as error:
                raise BadRequest(f"b64 is not valid base64: {error}") from None
    return None
