"""Lays linear weights out once, as the CPU's kernels read them, instead of on every product."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_TYPICAL_ROWS = 32
_READ_DIRECTLY = ("dt_proj",)  # Mamba multiplies by this layer's weight without calling it.
_FLOAT32_ROUNDING = 2**-24


def why_not(dtype: torch.dtype) -> str | None:
    if not torch.backends.mkldnn.is_available():
        return "torch was built without oneDNN"
    if dtype == torch.float16 or (
        dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        return f"this CPU has no kernel for {dtype}"
    return None


def prepack_weights(model: nn.Module) -> None:
    for parent in [module for module in model.modules() if type(module) not in (nn.Linear, Conv1D)]:
        for name, _ in list(parent.named_children()):
            child = getattr(parent, name)
            if type(child) is nn.Linear and name not in _READ_DIRECTLY:
                setattr(parent, name, PrepackedLinear(child.weight, child.bias))
            elif type(child) is Conv1D:  # GPT-2's linear layer, stored transposed
                setattr(parent, name, PrepackedLinear(child.weight.T, child.bias))


class PrepackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        # Some models read a layer's dtype from its weight. Any real use of this one will fail.
        self.weight = weight.new_empty(0)
        self._bias = None if bias is None else bias.detach()
        weight = weight.detach().contiguous()
        self._is_half = _fits_in_half(weight)
        if self._is_half:
            self._packed = torch.ops.quantized.linear_prepack_fp16(weight, self._bias)
        else:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor
        if not hidden.numel():
            output = hidden.new_empty(*hidden.shape[:-1], self.out_features)
        elif self._is_half:
            output = torch.ops.quantized.linear_dynamic_fp16(hidden, self._packed)
        else:
            output = torch.ops.mkldnn._linear_pointwise(
                hidden, self._packed, self._bias, "none", [], ""
            )
        return output


def _fits_in_half(weight: Tensor) -> bool:
    """Most checkpoints were saved in 16 bits, so their float32 weights carry nothing more.

    Reading half the bytes nearly doubles the speed of a small batch. The arithmetic stays in
    float32, and the layout is used only if it moves the weights less than float32's own rounding.
    """
    if weight.dtype != torch.float32 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    lost = weight.half().float().sub_(weight).norm()
    return bool(lost <= _FLOAT32_ROUNDING * weight.norm())
