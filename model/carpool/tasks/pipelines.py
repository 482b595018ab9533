"""Tasks that a transformers pipeline defines. Its own stages run, with batching in between."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import pipeline

from carpool.batching.one_pass import Item
from carpool.batching.shapes import ShapeCosts
from carpool.checkpoints.checkpoint import Checkpoint
from carpool.checkpoints.faults import explained
from carpool.errors import BadRequest, SetupError
from carpool.hardware import choose_device, choose_dtype, is_out_of_memory
from carpool.settings import Settings
from carpool.tasks.json_values import plain
from carpool.tasks.media import tokens_for
from carpool.tasks.task import Encoded, Executor, Options, Task

log = logging.getLogger(__name__)


class PipelineTask(Task[Options]):
    """Only rows of exactly one shape share a pass, since a model may be swayed by padding."""

    decodes_media = True

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        for name in ("shapes", "quantize"):
            if getattr(settings, name):
                raise SetupError(f"{name} is not available for {settings.task}")
        device = choose_device(settings)
        with explained(f"cannot load {settings.model_id} for {settings.task}"):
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

        return Encoded([_item(chunk, during) for chunk in chunks], finish)

    def load_executor(self) -> Executor:
        return _PipelineExecutor(self.pipeline)


def _item(chunk: Any, parameters: dict[str, Any]) -> Item:
    tensors = {key: value for key, value in chunk.items() if isinstance(value, torch.Tensor)}
    kind = repr(([(key, tensors[key].shape) for key in tensors], list(chunk), parameters))
    if "input_ids" in tensors:
        return Item((chunk, parameters), tensors["input_ids"].numel(), kind)
    values = max((tensor.numel() for tensor in tensors.values()), default=0)
    return Item((chunk, parameters), tokens_for(values, "pixel_values" in tensors), kind)


class _PipelineExecutor:
    may_pad = False
    costs: ShapeCosts | None = None
    replicas = 1

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._batches_well: bool | None = None
        self.on_gpu = pipeline.device.type == "cuda"
        self.summary = f"through its pipeline on {pipeline.device.type}"

    def run(self, items: list[Item], replica: int) -> list[Any]:
        if len(items) > 1 and self._batches_well is None:
            return self._try_batching(items)
        return self._together(items) if self._batches_well else list(map(self._alone, items))

    def _try_batching(self, items: list[Item]) -> list[Any]:
        """There is no example to check at load, so the first real batch is the self-check."""
        last = self._alone(items[-1])
        try:
            outputs = self._together(items)
            self._batches_well = _agree(outputs[-1], last)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            list(map(self._alone, items))  # If an input is at fault, this raises too.
            self._batches_well = False
        if self._batches_well:
            return outputs
        log.warning("This pipeline's answers change in a batch, so its inputs will run one by one")
        return [*map(self._alone, items[:-1]), last]

    def _alone(self, item: Item) -> Any:
        chunk, parameters = item.features
        return self._pipeline.forward(dict(chunk), **parameters)

    def _together(self, items: list[Item]) -> list[Any]:
        if len(items) == 1:
            return [self._alone(items[0])]
        chunks = [item.features[0] for item in items]
        batch = {key: _join([chunk[key] for chunk in chunks]) for key in chunks[0]}
        outputs = self._pipeline.forward(batch, **items[0].features[1])
        return [_row(outputs, row) for row in range(len(items))]


def _join(values: list[Any]) -> Any:
    if values[0] is None:
        return None
    return torch.cat(values) if isinstance(values[0], torch.Tensor) else values


def _row(outputs: Any, row: int) -> Any:
    if isinstance(outputs, torch.Tensor):
        return outputs[row : row + 1]
    if isinstance(outputs, dict):
        return type(outputs)({key: _row(value, row) for key, value in outputs.items()})
    if isinstance(outputs, tuple):
        return tuple(_row(value, row) for value in outputs)
    return outputs[row] if isinstance(outputs, list) else outputs


def _agree(batched: Any, alone: Any) -> bool:
    if isinstance(alone, dict):
        return all(_agree(batched[key], alone[key]) for key in alone)
    if not isinstance(alone, torch.Tensor):
        return True
    if not alone.is_floating_point():  # Generated tokens are padded to the batch's longest.
        return bool(torch.equal(batched[..., : alone.shape[-1]], alone))
    tolerance = math.sqrt(torch.finfo(alone.dtype).eps) * 3
    return batched.shape == alone.shape and bool(
        (batched - alone).norm() <= tolerance * alone.norm()
    )
