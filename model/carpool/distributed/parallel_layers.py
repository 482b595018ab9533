"""AutoTP's shards as plain linear layers, which Carpool's speed-ups and CUDA graphs can take."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from carpool.layers.base import linear_from


class RowParallelLinear(nn.Module):
    """A row-parallel linear layer: each rank multiplies its own features, and all are added up."""

    def __init__(self, weight: Tensor, bias: Tensor | None, features: slice | None) -> None:
        """`features` picks this rank's from an input that is not already split."""
        super().__init__()
        self.own = linear_from(weight, None if dist.get_rank() else bias)
        self._features = features

    @property
    def weight(self) -> Tensor:  # Some models read a layer's dtype from it.
        return self.own.weight

    def forward(self, hidden: Tensor) -> Tensor:
        if self._features:
            hidden = hidden[..., self._features].contiguous()
        output: Tensor = self.own.forward(hidden)
        if output.numel():
            dist.all_reduce(output)
        return output


def make_plain(model: nn.Module) -> None:
    from deepspeed.module_inject.layers import TensorParallel_Layer

    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, TensorParallel_Layer):
                setattr(parent, name, _plain(child))
    for module in model.modules():
        if hasattr(module, "qkv_proj") and hasattr(module, "num_key_value_groups"):
            _count_own_heads(module)


def split_experts(model: nn.Module, device: torch.device) -> None:
    """transformers stacks a layer's experts in one tensor, which AutoTP does not split.

    This must come first: AutoTP ends by moving all that it has left whole to the device.
    """
    for module in model.modules():
        if getattr(getattr(module, "gate_up_proj", None), "ndim", 0) == 3:
            _split_stack(module, device)


def _count_own_heads(attention: Any) -> None:
    """Phi-3 cuts its fused projection by the config's count of heads, which AutoTP leaves."""
    heads = attention.o_proj.weight.shape[1] // attention.head_dim
    kv_heads = (len(attention.qkv_proj.weight) // attention.head_dim - heads) // 2
    attention.config = _WithHeads(attention.config, heads)
    attention.num_key_value_heads = kv_heads
    attention.num_key_value_groups = heads // kv_heads


class _WithHeads:
    """A view of a config with another number of attention heads."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config = config
        self.num_attention_heads = heads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _split_stack(experts: Any, device: torch.device) -> None:
    if experts.gate_up_proj.shape[1] != 2 * experts.down_proj.shape[2]:
        return
    rank, degree = dist.get_rank(), dist.get_world_size()
    halves = experts.gate_up_proj.data.chunk(2, dim=1)
    gate_up = torch.cat([half.tensor_split(degree, 1)[rank] for half in halves], 1)
    down = experts.down_proj.data.tensor_split(degree, 2)[rank].contiguous()
    experts.gate_up_proj.data, experts.down_proj.data = gate_up.to(device), down.to(device)

    def add_up(module: nn.Module, arguments: object, output: Tensor) -> None:
        dist.all_reduce(output)

    experts.register_forward_hook(add_up)


def _plain(layer: Any) -> nn.Module:
    weight = layer.weight.data.contiguous()
    bias = None if layer.bias is None else layer.bias.data
    kind = type(layer).__name__
    if kind == "LinearAllreduce":
        return RowParallelLinear(weight, bias, features=None)
    if kind == "LmHeadLinearAllreduce":
        widths = [0] * dist.get_world_size()
        dist.all_gather_object(widths, weight.shape[1])
        start = sum(widths[: dist.get_rank()])
        return RowParallelLinear(weight, bias, slice(start, start + weight.shape[1]))
    if kind in ("LinearLayer", "fused_LinearLayer", "GateUpPack_LinearLayer"):
        return linear_from(weight, bias)
    unchanged: nn.Module = layer
    return unchanged
