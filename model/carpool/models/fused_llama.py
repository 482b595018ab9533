"""A Llama-family forward pass in few operations, over the model's own weights.

On a small batch, the overhead of each operation costs about as much as the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from carpool.attention.base import AttentionBackend, AttentionOptions
from carpool.attention.batch import PackedBatch
from carpool.layers.base import linear_from

_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def why_not(model: Any) -> str | None:
    kind = type(model)
    if kind.__name__ not in _ARCHITECTURES or not kind.__module__.startswith("transformers.models"):
        return "the model is not a Llama, Mistral or Qwen"
    if model.config.hidden_act != "silu":
        return "the model's activation is not SiLU"
    if getattr(model.config, "quantization_config", None):
        return "the model is quantised"
    return None


class FusedLlama(nn.Module):
    """A Llama, Mistral or Qwen with its QKV and its gate and up projections fused.

    It takes the model's layers apart as it goes, so that no weight is held twice.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embed = model.model.embed_tokens
        self.rotary = model.model.rotary_emb
        self.layers = nn.ModuleList()
        while model.model.layers:
            self.layers.append(_Layer(model.model.layers.pop(0), model.config))
        self.norm = _Norm(model.model.norm)
        self.head = model.lm_head

    def forward(self, batch: PackedBatch, attention: AttentionBackend) -> Tensor:
        hidden = self.embed(batch.ids)
        cos, sin = (table[0, :, None] for table in self.rotary(hidden, batch.positions[None]))
        # With the sign moved into the table, rotating is one roll and two products.
        first_half, second_half = sin.chunk(2, dim=-1)
        rotation = cos, torch.cat([-first_half, second_half], dim=-1)
        *inner, last = self.layers
        for layer in inner:
            hidden = layer.forward(hidden, rotation, attention)
        hidden = last.forward(hidden, rotation, attention, keep=batch.sampled)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


class _Layer(nn.Module):
    """One decoder layer: attention and then the MLP, each after its norm."""

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.head_size: int = attention.head_dim
        # From the weights, not the config: a tensor-parallel shard has only some of the heads.
        self.heads: int = len(attention.q_proj.weight) // self.head_size
        self.kv_heads: int = len(attention.k_proj.weight) // self.head_size
        window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self.options = AttentionOptions(attention.scaling, window)
        self.attention_norm = _Norm(layer.input_layernorm)
        self.qkv = _fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        self.qk_norms = None
        if hasattr(attention, "q_norm"):
            self.qk_norms = _Norm(attention.q_norm), _Norm(attention.k_norm)
        self.out = attention.o_proj
        self.mlp_norm = _Norm(layer.post_attention_layernorm)
        self.gate_up = _fuse(mlp.gate_proj, mlp.up_proj)
        self.down = mlp.down_proj

    def forward(
        self,
        hidden: Tensor,
        rotation: tuple[Tensor, Tensor],
        attention: AttentionBackend,
        keep: Tensor | None = None,
    ) -> Tensor:
        qkv = self.qkv.forward(self.attention_norm(hidden)).view(len(hidden), -1, self.head_size)
        qk, value = qkv.split_with_sizes([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self.qk_norms:
            query, key = qk.split_with_sizes([self.heads, self.kv_heads], dim=1)
            qk = torch.cat([self.qk_norms[0](query), self.qk_norms[1](key)], dim=1)
        cos, sin = rotation
        qk = (qk * cos).addcmul_(qk.roll(self.head_size // 2, dims=-1), sin)
        query, key = qk.split_with_sizes([self.heads, self.kv_heads], dim=1)
        attended = attention.attend(query, key, value, self.options).flatten(1)
        if keep is not None:  # After the last attention, only sampled tokens matter.
            hidden, attended = hidden[keep], attended[keep]
        hidden = self.out.forward(attended).add_(hidden)
        gate, up = self.gate_up.forward(self.mlp_norm(hidden)).chunk(2, dim=-1)
        output: Tensor = self.down.forward(silu(gate).mul_(up)).add_(hidden)
        return output


class _Norm:
    """An RMS norm. It is not a module, because calling one costs as much as the norm itself."""

    def __init__(self, norm: Any) -> None:
        self.weight: Tensor = norm.weight.data
        self.epsilon: float = norm.variance_epsilon

    def __call__(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, list(self.weight.shape), self.weight, self.epsilon)


def _fuse(*parts: Any) -> nn.Linear:
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    return linear_from(torch.cat([part.weight for part in parts]), bias)
