"""Runs a pipeline's own forward stage, in batches if those give the same answers."""

import logging
import math
from typing import Any

import torch

from carpool.platform.devices import is_out_of_memory
from carpool.scheduler.one_pass import EncodedRow
from carpool.scheduler.shapes import ShapeCosts

log = logging.getLogger(__name__)


class PipelineExecutor:
    may_pad = False
    costs: ShapeCosts | None = None
    replicas = 1

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._batches_well: bool | None = None
        self.on_gpu = pipeline.device.type == "cuda"
        self.summary = f"through its pipeline on {pipeline.device.type}"

    def run(self, items: list[EncodedRow], replica: int) -> list[Any]:
        if len(items) > 1 and self._batches_well is None:
            return self._try_batching(items)
        return self._together(items) if self._batches_well else list(map(self._alone, items))

    def _try_batching(self, items: list[EncodedRow]) -> list[Any]:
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

    def _alone(self, item: EncodedRow) -> Any:
        chunk, parameters = item.features
        return self._pipeline.forward(dict(chunk), **parameters)

    def _together(self, items: list[EncodedRow]) -> list[Any]:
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
