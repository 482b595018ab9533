"""Runs any transformers decoder on packed tokens, by standing in for its attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from carpool.attention.base import AttentionBackend, AttentionOptions
from carpool.attention.batch import PackedBatch
from carpool.errors import NotApplicable
from carpool.models.architecture import index_thresholds, rope_depends_on_length

_ATTENTION_NAME = "carpool"

_NOT_PACKABLE = {"s_aux": "attention sinks", "position_bias": "a position bias"}

Forward = Callable[[PackedBatch, AttentionBackend], Tensor]
"""A packed forward pass. It returns the logits of the batch's sampled tokens."""


def why_not_packable(model: Any, max_length: int) -> str | None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if not model.is_backend_compatible():
        return "the model's attention cannot be replaced"
    if rope_depends_on_length(config):
        return "the model's RoPE depends on the sequence's length"
    if other := _layer_types(config) - {"full_attention", "sliding_attention"}:
        return f"the model has {min(other)} layers"
    if thresholds := index_thresholds(config, max_length):
        return f"the model's {min(thresholds)} counts a token's place in the batch"
    return None


def through_transformers(model: Any) -> Forward:
    """Returns the model's own `forward`. The back end travels through it as a keyword."""
    config = model.config.get_text_config()
    model.config._attn_implementation = _ATTENTION_NAME
    slides = "sliding_attention" in _layer_types(config)

    def forward(batch: PackedBatch, attention: AttentionBackend) -> Tensor:
        logits: Tensor = model(
            input_ids=batch.ids[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.sampled,
            use_cache=False,
            attention_backend=attention,
        ).logits[0]
        if not attention.layer_options:
            raise NotApplicable("the model has no attention layers")
        # A short self-check would not notice this one.
        if slides and not any(options.window for options in attention.layer_options):
            raise NotApplicable("the model's sliding window exists only in its mask")
        return logits

    return forward


def _layer_types(config: Any) -> set[str]:
    default = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return set(getattr(config, "layer_types", None) or [default])


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, head, token, dimension] and returns [1, token, head, dimension]."""
    if "attention_backend" not in options:
        raise NotApplicable("the model's forward pass drops keyword arguments")
    for name, feature in _NOT_PACKABLE.items():
        if options.get(name) is not None:
            raise NotApplicable(f"the model's attention has {feature}")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    how = AttentionOptions(scale, options.get("sliding_window"), options.get("softcap"))
    return options["attention_backend"].attend(query, key, value, how)[None], None


AttentionInterface.register(_ATTENTION_NAME, _attention)
