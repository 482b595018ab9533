"""The interface that every replacement for a linear layer implements."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class ConvertedLinear(nn.Module, ABC):
    """A linear layer that keeps its weights in a format of its own.

    A row's output must not depend on the other rows, so no scale may be shared among them.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        # Some models read a layer's dtype from its weight. Any real use of this one will fail.
        self.weight = weight.new_empty(0)

    @abstractmethod
    def forward(self, hidden: Tensor) -> Tensor: ...

    def check_variants(self, hidden: Tensor) -> None:
        """Runs every kernel that some batch could choose, so that none compiles in a request."""


def linear_from(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Returns a plain linear layer over these tensors, without copying them."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear
