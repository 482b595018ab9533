"""Tasks that a transformers pipeline defines. Its own stages run, with batching in between."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import pipeline

from carpool.errors import BadRequest, SetupError
from carpool.models.checkpoint import Checkpoint
from carpool.models.load_errors import as_load_error
from carpool.platform.devices import choose_device, choose_dtype
from carpool.scheduler.one_pass import EncodedRow
from carpool.settings import Settings
from carpool.tasks.json_values import plain
from carpool.tasks.media import tokens_for
from carpool.tasks.task import Encoded, Options, Task


class PipelineTask(Task[Options]):
    """A task that runs a pipeline's stages. Its rows are never padded, which could sway them."""

    decodes_media = True

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        for name in ("shapes", "quantize"):
            if getattr(settings, name):
                raise SetupError(f"{name} is not available for {settings.task}")
        device = choose_device(settings)
        with as_load_error(f"cannot load {settings.model_id} for {settings.task}"):
            task: Any = settings.task
            self.pipeline: Any = pipeline(
                task,
                checkpoint.location,
                revision=checkpoint.settings.revision,
                trust_remote_code=settings.trust_remote_code,
                device=device,
                dtype=choose_dtype(settings, device, self.config),
                model_kwargs={"use_safetensors": None if settings.allow_pickle else True},
            )

    def through_pipeline(self, item: object, parameters: dict[str, Any]) -> Encoded:
        try:
            before, during, after = self.pipeline._sanitize_parameters(**parameters)
            prepared = self.pipeline.preprocess(item, **(self.pipeline._preprocess_params | before))
            is_chunked = isinstance(prepared, Iterator)
            chunks = list(prepared) if is_chunked else [prepared]
        except (ValueError, TypeError, KeyError) as error:
            raise BadRequest(
                f"{self.settings.task} refused the input: {str(error)[:200]}"
            ) from None
        during, after = (
            self.pipeline._forward_params | during,
            self.pipeline._postprocess_params | after,
        )

        def finish(outputs: list[Any]) -> object:
            return plain(self.pipeline.postprocess(outputs if is_chunked else outputs[0], **after))

        return Encoded([_row(chunk, during) for chunk in chunks], finish)


def _row(chunk: Any, parameters: dict[str, Any]) -> EncodedRow:
    tensors = {key: value for key, value in chunk.items() if isinstance(value, torch.Tensor)}
    kind = repr(([(key, tensors[key].shape) for key in tensors], list(chunk), parameters))
    if "input_ids" in tensors:
        return EncodedRow((chunk, parameters), tensors["input_ids"].numel(), kind)
    values = max((tensor.numel() for tensor in tensors.values()), default=0)
    return EncodedRow((chunk, parameters), tokens_for(values, "pixel_values" in tensors), kind)
