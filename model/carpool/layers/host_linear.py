"""Lets a model be checked and fused on a GPU that could not hold it before it is quantised."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class HostLinear(nn.Module):
    """A linear layer whose weights stay in the mapped checkpoint, and visit the device for use."""

    def __init__(
        self, parts: list[Tensor], bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        """The rows of `parts` follow each other. `bias` is already on the device."""
        super().__init__()
        self.parts, self.device, self.dtype = parts, device, dtype
        self.bias = None if bias is None else bias.detach()
        self.out_features, self.in_features = sum(map(len, parts)), parts[0].shape[1]

    @property
    def weight(self) -> Tensor:
        parts = [part.to(self.device, self.dtype) for part in self.parts]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def forward(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight, self.bias)
