"""Runs the model as it is, with whichever speed-ups reproduce its outputs at load."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from carpool.layers import linear_methods, native_gelu
from carpool.models.load_errors import as_load_error
from carpool.platform import resources
from carpool.platform.devices import choose_device
from carpool.runner.self_check import TOLERANCE
from carpool.scheduler.one_pass import EncodedRow
from carpool.scheduler.shapes import ShapeCosts
from carpool.settings import Settings
from carpool.tasks.executors.module import TaskModule, call
from carpool.tasks.tensors import Outputs, TensorTask

log = logging.getLogger(__name__)

_EXAMPLE_LENGTHS = (12, 5)


class EagerExecutor:
    costs: ShapeCosts | None = None
    replicas = 1

    def __init__(self, task: TensorTask[Any]) -> None:
        self._task = task
        self._device = choose_device(task.settings)
        self.module = TaskModule(task, self._device)
        self.on_gpu = self._device.type == "cuda"
        self.may_pad = True
        self.speedups: list[str] = []

    @property
    def summary(self) -> str:
        dtype = str(self.module.model.dtype).removeprefix("torch.")
        return f"on {self._device.type} in {dtype}" + (
            f" with {', '.join(dict.fromkeys(self.speedups))}" if self.speedups else ""
        )

    def run(self, items: list[EncodedRow], replica: int = 0) -> list[Outputs]:
        self._task.before_pass(self.module.model, items)
        inputs = self._task.collate(items, max(item.length for item in items))
        return call(self.module, inputs, self._device, len(items))


def load(task: TensorTask[Any]) -> EagerExecutor:
    failed: set[str] = set()
    with as_load_error(f"cannot run {task.settings.model_id}"):
        while True:
            executor = EagerExecutor(task)
            if not (culprit := _speed_up(executor, task, failed)):
                resources.give_back_freed_memory()
                return executor
            failed.add(culprit)  # It has changed the model, so start again from the checkpoint.


@torch.inference_mode()
def _speed_up(executor: EagerExecutor, task: TensorTask[Any], failed: set[str]) -> str | None:
    """Returns the setting of a speed-up that fails its self-check, if one does."""
    model = executor.module.model
    examples = [task.example(length) for length in _EXAMPLE_LENGTHS]
    expected = [executor.run([example])[0] for example in examples]
    tolerance = TOLERANCE[model.dtype]

    def agrees() -> bool:
        try:
            batches = [examples] if executor.may_pad else [[example] for example in examples]
            got = [outputs for batch in batches for outputs in executor.run(batch)]
        except Exception:
            return False
        return all(
            (own[: len(plain)] - plain).norm() <= tolerance * max(1, plain.norm())
            for outputs, alone in zip(got, expected, strict=True)
            for own, plain in zip(outputs, alone, strict=True)
        )

    if not agrees():
        log.warning("Padding changes this model's answers, so only equal lengths will share a pass")
        executor.may_pad = False
    off: dict[str, Any] = dict.fromkeys(failed, False)
    settings = replace(task.settings, **off)
    for name, transform, rounded_to in _transforms(task, settings, model):
        if getattr(settings, name) and transform(model):
            tolerance = TOLERANCE[rounded_to] if rounded_to else tolerance
            if not agrees():
                log.warning("Running without %s, which failed its self-check", name)
                return name
            executor.speedups.append(name)
    return None


def _transforms(
    task: TensorTask[Any], settings: Settings, model: Any
) -> Iterator[tuple[str, Callable[[Any], bool], torch.dtype | None]]:
    """Each one's setting, a function that says whether it applied, and what it rounds to."""
    if task.reads_first_token_only:
        yield "lean_layers", _end_on_first_token, None
    if model.device.type == "cpu":
        yield "prepack_weights", _put_channels_last, None
    rounded_to = linear_methods.rounding(settings, model.device, generates=False)
    if chosen := linear_methods.choose(settings, model.device, model.dtype, rounded_to):
        name, make = chosen
        if name == "native_kernels":
            yield name, native_gelu.replace_all, None
        yield name, partial(_swap_linears, make=make), rounded_to


def _swap_linears(model: Any, make: linear_methods.MakeLinear) -> bool:
    linear_methods.replace_all(model, make)
    return True


def _put_channels_last(model: Any) -> bool:
    """The layout that the CPU's convolutions work in. Their outputs then keep it too."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    for convolution in convolutions:
        weight = convolution.weight
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return bool(convolutions)


def _end_on_first_token(model: Any) -> bool:
    """A BERT's classifier reads one token, so the rest need not go on after the last attention."""
    kind = model.config.model_type
    if kind == "distilbert":
        after_attention = model.base_model.transformer.layer[-1].sa_layer_norm
    elif kind in ("bert", "roberta", "xlm-roberta", "camembert", "electra"):
        after_attention = model.base_model.encoder.layer[-1].attention.output
    else:
        return False

    def keep_first(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(tensor[:, :1].contiguous() for tensor in inputs)

    after_attention.register_forward_pre_hook(keep_first)
    return True
