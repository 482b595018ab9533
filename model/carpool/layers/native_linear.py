"""A linear layer on the native kernel, with its weights in the fewest bytes that lose nothing."""

from ctypes import addressof

import torch
from torch import Tensor
from torch.nn.functional import pad

from carpool.kernels.cpu.library import kernels
from carpool.kernels.cpu.structs import Weights
from carpool.kernels.formats import GROUP
from carpool.layers.base import ConvertedLinear
from carpool.layers.quantization import fits_in, quantise

_FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int16)
_NARROW = (torch.float16, torch.bfloat16)  # The first is the quicker to widen.


def rounded_bytes(rows: int, inputs: int) -> int:
    """The scratch that an integer product needs for its input."""
    return rows * (64 + 2 * (inputs + GROUP))


class NativeLinear(ConvertedLinear):
    """A linear layer on the C++ kernel. Its weights are panels of columns; see linear.h."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, rounded_to: torch.dtype | None = None
    ) -> None:
        super().__init__(weight)
        outputs, inputs = weight.shape
        width = kernels().panel_width()
        weight, spare = weight.detach(), -outputs % width
        weight = pad(weight, (0, 0, 0, spare)) if spare else weight
        self._bias = torch.zeros(len(weight)) if bias is None else pad(bias.detach(), (0, spare))
        self._scales = torch.empty(0)
        if rounded_to:
            weight, scales = quantise(weight, rounded_to)
            self._scales = scales.unflatten(0, (-1, width)).mT.contiguous()
            # [panel, pair of inputs, column, 2]
            panels = weight.view(len(weight) // width, width, -1, 2).transpose(1, 2)
        else:
            weight = weight.to(next((t for t in _NARROW if fits_in(weight, t)), weight.dtype))
            panels = weight.unflatten(0, (-1, width)).mT  # [panel, input, column]
            if weight.dtype == torch.bfloat16:
                panels = panels.unflatten(2, (2, -1)).mT
        self.panels = panels.contiguous()
        self.struct = Weights(
            panels=self.panels.data_ptr(),
            scales=self._scales.data_ptr(),
            bias=self._bias.data_ptr(),
            inputs=inputs,
            outputs=outputs,
            format=_FORMATS.index(weight.dtype),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.dtype != torch.float32 or hidden.shape[-1] != self.in_features:
            raise ValueError(f"expected float32 rows of {self.in_features}, not {hidden.shape}")
        hidden, rows = hidden.contiguous(), hidden.numel() // self.in_features
        output = hidden.new_empty(*hidden.shape[:-1], self.out_features)
        scratch = output
        if self._scales.numel():
            scratch = torch.empty(rounded_bytes(rows, self.in_features), dtype=torch.uint8)
        kernels().linear(
            addressof(self.struct),
            hidden.data_ptr(),
            output.data_ptr(),
            scratch.data_ptr(),
            rows,
            torch.get_num_threads(),
        )
        return output
