"""Brings a checkpoint to a GPU so that replacing its layers leaves no memory stranded.

transformers carves all weights from one allocation, and the holes that fusing and quantising
leave in it could never go to the KV cache. Here each weight has an allocation of its own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from carpool.layers.host_linear import HostLinear
from carpool.layers.linear_methods import plain_linears, weight_and_bias
from carpool.models import architecture, decoder, quantised
from carpool.models.checkpoint import Checkpoint
from carpool.settings import Settings


def load_on_device(
    checkpoint: Checkpoint, settings: Settings, device: torch.device, dtype: torch.dtype
) -> Any:
    """With `quantize`, linear layers stay on the host until their turn to be rounded."""
    config = checkpoint.config()
    if device.type == "cuda" and not checkpoint.adapter and not quantised.method(config):
        skeleton = architecture.skeleton(config, dtype, settings)
        is_rebuilt = settings.quantize or (settings.lean_layers and not decoder.why_not(skeleton))
        if is_rebuilt and not keeps_float32_layers(skeleton):
            model = load_mapped(checkpoint, skeleton, device)
            if settings.quantize:
                _leave_linears_on_host(model, device, dtype)
            _move_parameters(model, device, dtype)
            return model
    options = architecture.attention_options(config)
    return checkpoint.model(
        architecture.auto_class(config), dtype=dtype, device_map=device, **options
    )


def load_mapped(checkpoint: Checkpoint, skeleton: Any, device: torch.device) -> Any:
    """The weights stay in their stored dtype, and so in the file's pages. Buffers are moved."""
    config = checkpoint.config()
    model = checkpoint.model(
        architecture.auto_class(config), dtype="auto", **architecture.attention_options(config)
    )
    # Buffers that are computed, not stored, must come out as they would in the serving dtype.
    stored = model.state_dict().keys()
    for name, buffer in skeleton.named_buffers():
        owner, _, attribute = name.rpartition(".")
        value = model.get_buffer(name) if name in stored else buffer
        setattr(model.get_submodule(owner), attribute, value.to(device, buffer.dtype))
    return model


def weight_bytes(model: nn.Module) -> int:
    """Counts the layers that are still on the host too, in the dtype that they will arrive in."""
    on_host = [layer for layer in model.modules() if isinstance(layer, HostLinear)]
    sizes = [layer.out_features * layer.in_features * layer.dtype.itemsize for layer in on_host]
    return sum(sizes) + sum(parameter.nbytes for parameter in model.parameters())


def keeps_float32_layers(model: Any) -> bool:
    """Only transformers' own loader knows which those are."""
    return bool(model._keep_in_fp32_modules or model._keep_in_fp32_modules_strict)


def _leave_linears_on_host(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    embedding = model.get_input_embeddings().weight
    for parent, name in plain_linears(model):
        weight, bias = weight_and_bias(getattr(parent, name))
        if weight is not embedding:  # A tied head goes with the embedding.
            bias = None if bias is None else bias.to(device, dtype)
            setattr(parent, name, HostLinear([weight.detach()], bias, device, dtype))


def _move_parameters(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    moved: dict[Tensor, nn.Parameter] = {}  # Tied weights stay tied.
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in moved:
                values = old.to(device, dtype if old.is_floating_point() else None)
                moved[old] = nn.Parameter(values, requires_grad=False)
            setattr(module, name, moved[old])
