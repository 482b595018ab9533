"""Weight-only int8 in plain torch."""

from torch import Tensor
from torch.nn.functional import linear

from carpool.kernels.formats import GROUP
from carpool.layers.base import ConvertedLinear
from carpool.layers.quantization import quantise


class Int8Linear(ConvertedLinear):
    """A linear layer with int8 weights, for a device that has none of Carpool's kernels.

    Activations stay as they are, and the weights are widened for each product.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight)
        self._bias = None if bias is None else bias.detach()
        self._integers, self._scales = quantise(weight.detach())

    def forward(self, hidden: Tensor) -> Tensor:
        groups = self._integers.unflatten(1, (-1, GROUP)) * self._scales[..., None].to(hidden.dtype)
        return linear(hidden, groups.flatten(1)[:, : self.in_features], self._bias)
