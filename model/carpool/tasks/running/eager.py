"""Runs the model as it is, with whichever speed-ups reproduce its outputs at load."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from carpool import machine
from carpool.batching.one_pass import Item
from carpool.batching.shapes import ShapeCosts
from carpool.checkpoints.faults import explained
from carpool.generation.runners.self_check import TOLERANCE
from carpool.generation.runners.speedups import linears
from carpool.generation.runners.speedups.native import gelu
from carpool.hardware import choose_device
from carpool.settings import Settings
from carpool.tasks.running.module import TaskModule, call
from carpool.tasks.tensors import Outputs, TensorTask

log = logging.getLogger(__name__)

_EXAMPLE_LENGTHS = (12, 5)


class Eager:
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

    def run(self, items: list[Item], replica: int = 0) -> list[Outputs]:
        self._task.before_pass(self.module.model, items)
        inputs = self._task.collate(items, max(item.length for item in items))
        return call(self.module, inputs, self._device, len(items))


def load(task: TensorTask[Any]) -> Eager:
    failed: set[str] = set()
    with explained(f"cannot run {task.settings.model_id}"):
        while True:
            executor = Eager(task)
            if not (culprit := _speed_up(executor, task, failed)):
                machine.give_back_freed_memory()
                return executor
            failed.add(culprit)  # It has changed the model, so start again from the checkpoint.


@torch.inference_mode()
def _speed_up(executor: Eager, task: TensorTask[Any], failed: set[str]) -> str | None:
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
    rounded_to = linears.rounding(settings, model.device, generates=False)
    if chosen := linears.choose(settings, model.device, model.dtype, rounded_to):
        name, make = chosen
        if name == "native_kernels":
            yield name, gelu.replace_all, None
        yield name, partial(_swap_linears, make=make), rounded_to


def _swap_linears(model: Any, make: linears.MakeLinear) -> bool:
    linears.replace_all(model, make)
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
