"""Runs the model as it is, with whichever speed-ups reproduce its outputs at load."""

import logging
from collections.abc import Callable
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
from carpool.hardware import choose_device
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
            f" with {', '.join(self.speedups)}" if self.speedups else ""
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
    transforms: dict[str, Callable[[Any], bool]] = {}
    if task.reads_first_token_only:
        transforms["lean_layers"] = _end_on_first_token
    off: dict[str, Any] = dict.fromkeys(failed, False)
    settings = replace(task.settings, **off)
    rounded_to = torch.int8 if settings.quantize else None
    if chosen := linears.choose(settings, model.device, model.dtype, rounded_to):
        transforms[chosen[0]] = partial(_swap_linears, make=chosen[1])
    for name, transform in transforms.items():
        if getattr(settings, name) and transform(model):
            if settings.quantize and name != "lean_layers":
                tolerance = TOLERANCE[torch.int8]
            if not agrees():
                log.warning("Running without %s, which failed its self-check", name)
                return name
            executor.speedups.append(name)
    return None


def _swap_linears(model: Any, make: linears.MakeLinear) -> bool:
    linears.replace_all(model, make)
    return True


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
