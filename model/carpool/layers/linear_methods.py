"""Chooses how linear layers store and multiply their weights, and converts a model's.

To add a quantisation scheme, write a `ConvertedLinear` and return it from `choose`.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from carpool.errors import Mismatch
from carpool.kernels.cpu import library
from carpool.layers import prepacked_linear
from carpool.layers.base import ConvertedLinear
from carpool.layers.int8_linear import Int8Linear
from carpool.layers.native_linear import NativeLinear
from carpool.platform.devices import has_triton
from carpool.settings import Settings

log = logging.getLogger(__name__)

_READ_DIRECTLY = ("dt_proj",)  # Mamba multiplies by this layer's weight without calling it.
# The most that one product may differ from the plain layer's, by the type that it rounds to.
_TOLERANCE = {
    torch.float32: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 2e-2,
    torch.int16: 5e-3,
    torch.int8: 5e-2,
}
_CHECKED_ROWS = 7


@dataclass(frozen=True)
class LinearMethod:
    """One way to store and multiply the weights of linear layers."""

    setting: str
    """The setting that asks for it."""
    make: Callable[[Tensor, Tensor | None], ConvertedLinear]
    rounded_to: torch.dtype | None = None

    def convert(self, model: nn.Module) -> bool:
        """Replaces the model's linear layers, and says whether there were any.

        The first layer of each shape is compared with the one that it replaces.
        """
        checked_shapes = set()
        for parent in [m for m in model.modules() if type(m) not in (nn.Linear, Conv1D)]:
            # Only the names are listed, so that each old layer is freed when it is replaced.
            for name in [name for name, _ in parent.named_children()]:
                child = getattr(parent, name)
                if type(child) not in (nn.Linear, Conv1D) or name in _READ_DIRECTLY:
                    continue
                # Conv1D is GPT-2's linear layer, which is stored transposed.
                weight = child.weight.T if type(child) is Conv1D else child.weight
                converted = self.make(weight, child.bias)
                if weight.shape not in checked_shapes:
                    checked_shapes.add(weight.shape)
                    self._check(converted, weight, child.bias)
                setattr(parent, name, converted)
        return bool(checked_shapes)

    def _check(self, converted: ConvertedLinear, weight: Tensor, bias: Tensor | None) -> None:
        generator = torch.Generator().manual_seed(0)
        hidden = torch.randn(_CHECKED_ROWS, weight.shape[1], generator=generator).to(weight)
        expected = linear(hidden, weight, bias).float()
        error = (converted.forward(hidden).float() - expected).norm()
        tolerance = max(_TOLERANCE[weight.dtype], _TOLERANCE[self.rounded_to or weight.dtype])
        if not error <= tolerance * expected.norm():
            raise Mismatch(f"a linear layer's output is off by {error / expected.norm():.2%}")


def rounding(settings: Settings, device: torch.device, generates: bool) -> torch.dtype | None:
    """Returns the integers that the weights become, if any.

    With VNNI, 16-bit integers multiply as fast as bfloat16 does, and keep 15 bits to its 8. Only
    generation gets them unasked, since other tasks' callers would see the scores move.
    """
    if settings.quantize or not generates:
        return torch.int8 if settings.quantize else None
    is_left_to_us = settings.dtype == "auto" and device.type == "cpu" and settings.native_kernels
    can_run = is_left_to_us and library.target() == "VNNI" and not library.why_not(torch.float32)
    return torch.int16 if can_run else None


def choose(
    settings: Settings, device: torch.device, dtype: torch.dtype, generates: bool
) -> LinearMethod | None:
    """Returns the best method that the settings and the machine allow, if any beats torch's."""
    on_cpu = device.type == "cpu"
    if on_cpu and settings.native_kernels:
        if not (obstacle := library.why_not(dtype)):
            rounded_to = rounding(settings, device, generates)
            make = partial(NativeLinear, rounded_to=rounded_to)
            return LinearMethod("native_kernels", make, rounded_to)
        log.info("Running without native_kernels: %s", obstacle)
    if settings.quantize:
        make_int8 = partial(Int8Linear, with_triton=has_triton(device))
        return LinearMethod("quantize", make_int8, torch.int8)
    if on_cpu and settings.prepack_weights:
        if not (obstacle := prepacked_linear.why_not(dtype)):
            return LinearMethod("prepack_weights", prepacked_linear.PrepackedLinear)
        log.info("Running without prepack_weights: %s", obstacle)
    return None
