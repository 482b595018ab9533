"""`{"text", "text_length", "min_length"}`, the body of SageMaker's early LLM examples."""

from collections.abc import Sequence

from carpool.jobs.job import Job
from carpool.jobs.parameters import Parameters
from carpool.protocol.dialects.lmi import LmiDialect


class TextLengthDialect(LmiDialect):
    """A dialect that samples, and replies as a pipeline does. Any other key is a parameter."""

    def __init__(self, body: dict[str, object]) -> None:
        parameters = {"do_sample": True, **body}
        text = parameters.pop("text")
        if "text_length" in parameters:
            parameters["max_length"] = parameters.pop("text_length")
            Parameters.parse(parameters, spelled={"max_length": "text_length"})
        super().__init__({"inputs": [text], "parameters": parameters}, "pipeline")

    def whole(self, jobs: Sequence[Job]) -> object:
        return self.result(jobs[0])
