"""Chooses the best linear layer that the settings and the machine allow, and swaps it in."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from carpool.kernels.cpu import library
from carpool.layers import prepacked_linear
from carpool.layers.int8_linear import Int8Linear
from carpool.layers.native_linear import NativeLinear
from carpool.platform.devices import has_triton
from carpool.settings import Settings

log = logging.getLogger(__name__)

_READ_DIRECTLY = ("dt_proj",)  # Mamba multiplies by this layer's weight without calling it.

MakeLinear = Callable[[Tensor, Tensor | None], nn.Module]


def rounding(settings: Settings, device: torch.device, generates: bool) -> torch.dtype | None:
    """The integers that the weights become, if any.

    With VNNI, 16-bit integers multiply as fast as bfloat16 does, and keep 15 bits to its 8. Only
    generation gets them unasked, since other tasks' callers would see the scores move.
    """
    if settings.quantize or not generates:
        return torch.int8 if settings.quantize else None
    is_left_to_us = settings.dtype == "auto" and device.type == "cpu" and settings.native_kernels
    can_run = is_left_to_us and library.target() == "VNNI" and not library.why_not(torch.float32)
    return torch.int16 if can_run else None


def choose(
    settings: Settings, device: torch.device, dtype: torch.dtype, rounded_to: torch.dtype | None
) -> tuple[str, MakeLinear] | None:
    """The setting to turn off if the layer fails its self-check, and the way to make one."""
    on_cpu = device.type == "cpu"
    if on_cpu and settings.native_kernels:
        if not (obstacle := library.why_not(dtype)):
            return "native_kernels", partial(NativeLinear, rounded_to=rounded_to)
        log.info("Running without native_kernels: %s", obstacle)
    if settings.quantize:
        return "quantize", partial(Int8Linear, with_triton=has_triton(device))
    if on_cpu and settings.prepack_weights:
        if not (obstacle := prepacked_linear.why_not(dtype)):
            return "prepack_weights", prepacked_linear.PrepackedLinear
        log.info("Running without prepack_weights: %s", obstacle)
    return None


def replace_all(model: nn.Module, make: MakeLinear) -> None:
    for parent in [module for module in model.modules() if type(module) not in (nn.Linear, Conv1D)]:
        for name, _ in list(parent.named_children()):
            child = getattr(parent, name)
            if type(child) is nn.Linear and name not in _READ_DIRECTLY:
                setattr(parent, name, make(child.weight, child.bias))
            elif type(child) is Conv1D:  # GPT-2's linear layer, stored transposed
                setattr(parent, name, make(child.weight.T, child.bias))
