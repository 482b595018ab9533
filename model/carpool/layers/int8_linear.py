"""Weight-only int8, in torch and Triton."""

from torch import Tensor
from torch.nn.functional import linear

from carpool.kernels.formats import GROUP
from carpool.layers.base import ConvertedLinear
from carpool.layers.quantization import quantise

# With more rows, arithmetic takes most of the time, and widening the weights first costs little.
_MOST_KERNEL_ROWS = 64


class Int8Linear(ConvertedLinear):
    """A linear layer with int8 weights, for a GPU or for a CPU without the native kernels.

    Activations stay as they are.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, with_triton: bool = False) -> None:
        super().__init__(weight)
        self._bias = None if bias is None else bias.detach()
        self._integers, self._scales = quantise(weight.detach())
        self._with_triton = with_triton

    def forward(self, hidden: Tensor) -> Tensor:
        if self._with_triton and 0 < hidden.numel() <= _MOST_KERNEL_ROWS * self.in_features:
            from carpool.kernels.triton.int8_matmul import multiply

            output = multiply(hidden, self._integers, self._scales)
            return output if self._bias is None else output.add_(self._bias)
        groups = self._integers.unflatten(1, (-1, GROUP)) * self._scales[..., None].to(hidden.dtype)
        return linear(hidden, groups.flatten(1)[:, : self.in_features], self._bias)
