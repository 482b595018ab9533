"""OpenAI's `{"input": ...}` bodies."""

import base64
import struct
from collections.abc import Sequence
from typing import Any, Literal

from carpool.errors import BadRequest
from carpool.jobs.fields import Fields
from carpool.jobs.job import Job
from carpool.protocol.dialects.base import Dialect
from carpool.protocol.dialects.openai import error_object
from carpool.protocol.dialects.tasks import task_job


class EmbeddingsBody(Fields):
    """The fields of an embeddings request."""

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool | None = None
    model: str = ""
    user: str = ""


class EmbeddingsDialect(Dialect):
    """The dialect of `/v1/embeddings`."""

    def __init__(self, body: object, model_name: str, is_strict: bool = False) -> None:
        self._fields = fields = EmbeddingsBody.parse(body)
        self._model_name = model_name
        self._is_strict = is_strict
        if fields.input == []:
            raise BadRequest("input is an empty list; send at least one")
        options = {"dimensions": fields.dimensions, "truncate": fields.truncate}
        items = fields.input if isinstance(fields.input, list) else [fields.input]
        self.jobs = [task_job(item, options) for item in items]

    def whole(self, jobs: Sequence[Job]) -> object:
        failed = next((job for job in jobs if job.error), None)
        if self._is_strict and failed and failed.error:
            raise type(failed.error)(f"input {failed.index}: {failed.error}")
        tokens = sum(job.prompt_tokens for job in jobs if not job.error)
        return {
            "object": "list",
            "model": self._model_name,
            "data": [
                {"object": "embedding", "index": job.index, **self._entry(job)} for job in jobs
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _entry(self, job: Job) -> dict[str, object]:
        if job.error:
            return {"embedding": None, **error_object(str(job.error), job.error.code)}
        if self._fields.encoding_format == "float":
            return {"embedding": job.result}
        packed = struct.pack(f"<{len(job.result)}f", *job.result)
        return {"embedding": base64.b64encode(packed).decode()}
