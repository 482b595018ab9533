"""The lean Llama with each layer as two native calls, and keys and values read in place."""

from ctypes import Structure, addressof, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from carpool.attention.base import PackedBatch
from carpool.kernels.cpu.library import kernels
from carpool.layers.native_linear import NativeLinear, Weights, rounded_bytes
from carpool.models.fused_llama import FusedLlama
from carpool.plans.blocks import blocks_for

_LINEARS = ("qkv", "out", "gate_up", "down")
_TOKENS_PER_TILE = 8
_SPARE_SCORES = 64  # The kernel scores this many keys at once, also past the end.


class _Layer(Structure):
    _fields_ = (
        *((name, Weights) for name in _LINEARS),
        *((f"{name}_norm", c_void_p) for name in ("attention", "mlp", "query", "key")),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_size", "window")),
        *((name, c_float) for name in ("scale", "epsilon")),
    )


class _Pass(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("hidden", "attended", "narrow", "wide", "rounded")),
        *((name, c_void_p) for name in ("cos", "sin", "slots")),
        *((name, c_int64) for name in ("tokens", "threads")),
        *((name, c_void_p) for name in ("tiles", "tables", "scores")),
        *((name, c_int64) for name in ("tile_count", "scores_per_thread")),
    )


def applies_to(model: Any) -> bool:
    """Not to a tensor-parallel shard, whose layers stop to exchange their sums."""
    return isinstance(model, FusedLlama) and all(
        layer.head_size % 8 == 0
        and all(type(getattr(layer, name)) is NativeLinear for name in _LINEARS)
        for layer in list[Any](model.layers)
    )


class NativeLlama:
    def __init__(self, lean: Any) -> None:
        self._lean = lean  # It owns the tensors that the structs point to.
        self.embed = lean.embed
        self._layers = [_describe(layer) for layer in lean.layers]
        self._shape = first = self._layers[0]
        self._like_keys = torch.empty(0, first.kv_heads, first.head_size)

    def __call__(self, batch: PackedBatch) -> Tensor:
        lean, shape, library = self._lean, self._shape, kernels()
        hidden = self.embed(batch.ids)
        tokens, threads = len(hidden), torch.get_num_threads()
        cos, sin = (table[0].contiguous() for table in lean.rotary(hidden, batch.positions[None]))
        tiles, tables, most_scores = self._plan_attention(batch)
        attended = torch.empty(tokens, shape.out.inputs)
        widest_input = max(shape.qkv.inputs, shape.out.inputs, shape.down.inputs)
        narrow = torch.empty(tokens, widest_input)
        wide = torch.empty(tokens, max(shape.qkv.outputs, shape.gate_up.outputs))
        rounded = torch.empty(rounded_bytes(tokens, widest_input), dtype=torch.uint8)
        scores = torch.empty(threads, most_scores)
        buffers = hidden, attended, narrow, wide, rounded, cos, sin, batch.slots
        step = _Pass(
            *(tensor.data_ptr() for tensor in buffers),
            *(tokens, threads, tiles.data_ptr(), tables.data_ptr(), scores.data_ptr()),
            *(len(tiles), most_scores),
        )
        for number, layer in enumerate(self._layers):
            keys, values = batch.kv.layer(number, self._like_keys, self._like_keys)
            pointers = addressof(layer), addressof(step)
            library.attention_half(*pointers, keys.data_ptr(), values.data_ptr())
            if layer is self._layers[-1]:  # After the last attention, only sampled tokens matter.
                hidden, attended = hidden[batch.sampled], attended[batch.sampled]
                step.hidden, step.attended = hidden.data_ptr(), attended.data_ptr()
                step.tokens = len(hidden)
            library.mlp_half(*pointers)
        logits: Tensor = lean.head.forward(lean.norm(hidden))
        return logits

    def _plan_attention(self, batch: PackedBatch) -> tuple[Tensor, Tensor, int]:
        tiles, tables, first_token, most_scores = [], list[int](), 0, 0
        for span in batch.spans:
            count = len(span.tokens)
            tiles += [
                (first_token + n, min(_TOKENS_PER_TILE, count - n), span.start + n, len(tables))
                for n in range(0, count, _TOKENS_PER_TILE)
            ]
            tables += span.blocks[: blocks_for(span.end)]
            first_token += count
            row = span.end + _SPARE_SCORES
            most_scores = max(most_scores, min(_TOKENS_PER_TILE, count) * row)
        if max(tables) >= batch.kv.blocks:  # The kernel would write outside the pool.
            raise IndexError(f"there is no block {max(tables)}")
        group = self._shape.heads // self._shape.kv_heads
        return torch.tensor(tiles), torch.tensor(tables), most_scores * group


def _describe(layer: Any) -> _Layer:
    norms = layer.attention_norm, layer.mlp_norm, *(layer.qk_norms or (None, None))
    return _Layer(
        *(getattr(layer, name).described for name in _LINEARS),
        *(norm and norm.weight.data_ptr() for norm in norms),
        *(layer.heads, layer.kv_heads, layer.head_size, layer.options.window or 0),
        *(layer.options.scale, layer.attention_norm.epsilon),
    )
