"""GELU on the native kernel.

torch has oneDNN compile and keep a kernel for each shape. Batches have ever new shapes, and a
long run would grow by hundreds of MiB.
"""

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

from carpool.kernels.cpu.library import kernels


class NativeGelu(nn.Module):
    """The exact GELU, on the C++ kernel."""

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.dtype != torch.float32 or not hidden.is_contiguous():
            return nn.functional.gelu(hidden)
        output = torch.empty_like(hidden)
        kernels().gelu(
            hidden.data_ptr(), output.data_ptr(), hidden.numel(), torch.get_num_threads()
        )
        return output


def replace_all(model: nn.Module) -> bool:
    found = [
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child) is GELUActivation or (type(child) is nn.GELU and child.approximate == "none")
    ]
    for parent, name in found:
        setattr(parent, name, NativeGelu())
    return bool(found)
