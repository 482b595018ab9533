"""The memory that a model takes on each device, worked out without its weights."""

import math
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModel

from carpool.models import architecture, quantised
from carpool.runner.memory import PassLimits
from carpool.settings import Settings

# The costliest kind of sampling holds the logits, a sorted copy, its indexes and the noise.
_SAMPLING_BYTES_PER_LOGIT = 64
_ATTENTION_NAMES = ("attn", "attention")


def parameter_count(config: Any, settings: Settings) -> int:
    """Counts the parameters of a model of any task, without its comparatively small head."""
    with init_empty_weights():
        model = AutoModel.from_config(config, trust_remote_code=settings.trust_remote_code)
    return sum(parameter.numel() for parameter in model.parameters())


class Footprint:
    """A generating model's parameter counts, from which its memory at any degree follows."""

    def __init__(self, config: Any, settings: Settings) -> None:
        self.config = config
        model = architecture.skeleton(config, torch.float32, settings)
        self._attention = self._feed_forward = 0
        for block in architecture.blocks(model):
            for name, parameter in block.named_parameters():
                if parameter.ndim < 2:
                    continue
                if any(word in name.lower() for word in _ATTENTION_NAMES):
                    self._attention += parameter.numel()
                else:
                    self._feed_forward += parameter.numel()
        head = model.get_output_embeddings().weight
        self._head: int = head.numel()
        self._head_is_tied = head is model.get_input_embeddings().weight
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        # T5's config always claims a tied head, but this flag still reflects the checkpoint.
        if getattr(config, "scale_decoder_outputs", None) is False and self._head_is_tied:
            self._head_is_tied = False
            self.parameters += self._head

    def weight_bytes(self, dtype: torch.dtype, degree: int = 1) -> int:
        """The weights of the rank with the most heads. Every rank has all embeddings and norms."""
        heads = architecture.kv_heads(self.config)
        heads_on_rank = math.ceil(heads / degree)
        in_blocks = self._attention * heads_on_rank / heads + self._feed_forward / degree
        others: float = self.parameters - self._attention - self._feed_forward
        if degree > 1:
            others += self._head / degree - (0 if self._head_is_tied else self._head)
        return int(in_blocks * self._bytes_per_block_weight(dtype) + others * dtype.itemsize)

    def kv_bytes_per_token(self, dtype: torch.dtype, degree: int = 1) -> int:
        return architecture.kv_bytes_per_token(self.config, dtype, degree)

    def pass_bytes(self, dtype: torch.dtype, degree: int, limits: PassLimits) -> int:
        """An estimate of what loading measures: a full pass's activations and its sampling."""
        text = self.config.get_text_config(decoder=True)
        inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        per_token = (6 * text.hidden_size + 3 * inner // degree) * dtype.itemsize
        sampling = limits.rows * text.vocab_size * _SAMPLING_BYTES_PER_LOGIT
        return int(limits.tokens * per_token + sampling)

    def _bytes_per_block_weight(self, dtype: torch.dtype) -> float:
        described = quantised.description(self.config)
        if not described:
            return dtype.itemsize
        if described.get("load_in_4bit"):  # Every 64 weights share one scale.
            return 0.5 + (1 if described.get("bnb_4bit_use_double_quant") else 4) / 64
        groups = described.get("config_groups") or {"": {"weights": described}}
        weights = next(iter(groups.values())).get("weights") or {}
        size: float = (weights.get("bits") or weights.get("num_bits") or 8) / 8
        group_size: int = weights.get("group_size") or 0
        if group_size <= 0:
            return size
        return size + (2 + size) / group_size  # Each group has a scale and a zero point.
