"""Any other transformers pipeline."""

import inspect
import re
from typing import Any

from transformers.pipelines import SUPPORTED_TASKS

from carpool.errors import BadRequest, unknown
from carpool.jobs.task_names import takes_audio
from carpool.tasks.media import read_audio, read_image
from carpool.tasks.pipelines import PipelineTask
from carpool.tasks.task import Encoded
from carpool.tasks.text import read_text

# A pipeline would open what these name, or pass them on to code that can.
_UNSAFE_PARAMETERS = re.compile(
    r"image|audio|video|url|path|file|model|kwargs|params|config|tokenizer|processor|timeout|self"
)
_TEXT_FIELDS = ("question", "query", "text", "candidate_labels")


class GenericPipeline(PipelineTask[Any]):
    """A task for any pipeline that has no file of its own."""

    def read_options(self, given: object) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise BadRequest("parameters must be an object")
        pipeline = self.pipeline
        stages = pipeline._sanitize_parameters, pipeline.preprocess, pipeline.postprocess
        known = {
            name
            for stage in stages
            for name, parameter in inspect.signature(stage).parameters.items()
            if parameter.default is not parameter.empty and not _UNSAFE_PARAMETERS.search(name)
        }
        for name, value in given.items():
            if name not in known:
                raise BadRequest(unknown("parameter", name, sorted(known)))
            if not _is_flat(value):
                raise BadRequest(f"{name} must be a number, a string or a list of them")
        return given

    def encode(self, item: object, options: dict[str, Any]) -> Encoded:
        described: Any = SUPPORTED_TASKS[self.settings.task]
        if described["type"] == "text":
            return self.through_pipeline(read_text(item), options)
        if not isinstance(item, dict) or "b64" in item:
            return self.through_pipeline(self._read_media(item), options)
        fields = {
            name: value if name in _TEXT_FIELDS and _is_flat(value) else self._read_media(value)
            for name, value in item.items()
        }
        return self.through_pipeline(fields, options)

    def _read_media(self, item: object) -> object:
        if takes_audio(self.settings.task):
            return read_audio(item, self.pipeline.feature_extractor.sampling_rate, self.settings)
        return read_image(item, self.settings)


def _is_flat(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(item is None or isinstance(item, bool | int | float | str) for item in items)
