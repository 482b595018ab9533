"""Weights as integers, with a scale for every 64. No scale depends on what shares a batch."""

from torch import Tensor, nn
from torch.nn.functional import linear

from carpool.kernels.formats import GROUP
from carpool.layers.quantization import quantise

# Above this, the product's time is arithmetic, and widening the weights first costs little.
_MOST_KERNEL_ROWS = 64


class Int8Linear(nn.Module):
    """For a GPU, or a CPU without the native kernels. Activations stay as they are."""

    def __init__(self, weight: Tensor, bias: Tensor | None, with_triton: bool = False) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight.new_empty(0)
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
