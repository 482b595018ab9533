"""Hands a packed pass to the Triton kernels, which read KV blocks where they lie."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from carpool.attention.base import AttentionBackend, AttentionOptions
from carpool.attention.batch import PackedBatch
from carpool.attention.kv_cache import KvCache
from carpool.errors import NotApplicable
from carpool.kernels.triton import paged_attention
from carpool.plans.blocks import BLOCK_SIZE, blocks_for
from carpool.platform.devices import upload

_LEAST_DOT = 16  # Triton's smallest matrix product
# The kernel's loop loads this many bytes of keys at a time, which fits a T4's shared memory.
_KEY_BYTES = 16384


class TritonAttentionBackend(AttentionBackend):
    """The GPU back end. Its metadata is a block table, and the pass cut into tiles."""

    def __init__(self, batch: PackedBatch, kv: KvCache) -> None:
        super().__init__(batch, kv)
        spans = batch.spans
        table = np.zeros((len(spans), blocks_for(max(span.end for span in spans))), np.int32)
        for row, span in zip(table, spans, strict=True):
            count = blocks_for(span.end)
            row[:count] = span.blocks[:count]
        self.table = upload(table, batch.ids.device)
        self.is_decode = len(self.batch.ids) == len(spans)
        self._tiles: dict[int, Tensor] = {}

    def tiles(self, tokens_per_tile: int) -> Tensor:
        """Each tile's first token, token count, first position and row of the table."""
        if tokens_per_tile not in self._tiles:
            tiles, first_token = [], 0
            for row, span in enumerate(self.batch.spans):
                for offset in range(0, len(span.tokens), tokens_per_tile):
                    count = min(tokens_per_tile, len(span.tokens) - offset)
                    tiles.append((first_token + offset, count, span.start + offset, row))
                first_token += len(span.tokens)
            self._tiles[tokens_per_tile] = upload(tiles, self.batch.ids.device, torch.int32)
        return self._tiles[tokens_per_tile]

    def write_kv(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor) -> None:
        if key.shape != value.shape:
            raise NotApplicable("the model's keys and values differ in size")
        key, value = _with_dense_heads(key), _with_dense_heads(value)
        tokens, kv_heads, head_size = key.shape
        paged_attention.write_kv[(tokens,)](
            key,
            value,
            key_cache,
            value_cache,
            self.batch.slots,
            key_token_stride=key.stride(0),
            key_head_stride=key.stride(1),
            value_token_stride=value.stride(0),
            value_head_stride=value.stride(1),
            **write_constants(kv_heads, head_size),
        )

    def compute(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, options: AttentionOptions
    ) -> Tensor:
        query = _with_dense_heads(query)
        heads, kv_heads, head_size = query.shape[1], key_cache.shape[1], key_cache.shape[2]
        constants = attend_constants(
            heads, kv_heads, head_size, query.dtype, options, self.is_decode
        )
        tiles = self.tiles(1 if self.is_decode else constants["ROWS"] // constants["GROUP"])
        output = query.new_empty(query.shape)
        paged_attention.attend[(len(tiles), kv_heads)](
            output,
            query,
            key_cache,
            value_cache,
            tiles,
            self.table,
            table_stride=self.table.stride(0),
            query_token_stride=query.stride(0),
            query_head_stride=query.stride(1),
            scale=options.scale,
            **constants,
            num_stages=2,
        )
        return output


def write_constants(kv_heads: int, head_size: int) -> dict[str, Any]:
    width = next_power_of_2(kv_heads * head_size)
    return {"KV_HEADS": kv_heads, "HEAD_SIZE": head_size, "WIDTH": width}


def attend_constants(
    heads: int,
    kv_heads: int,
    head_size: int,
    dtype: torch.dtype,
    options: AttentionOptions,
    is_decode: bool,
) -> dict[str, Any]:
    group = heads // kv_heads
    padded_head_size = max(_LEAST_DOT, next_power_of_2(head_size))
    num_keys = min(64, max(_LEAST_DOT, _KEY_BYTES // (padded_head_size * dtype.itemsize)))
    return {
        "SOFTCAP": float(options.softcap or 0),
        "WINDOW": options.window or 0,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_SIZE": head_size,
        "PADDED_HEAD_SIZE": padded_head_size,
        "BLOCK_SIZE": BLOCK_SIZE,
        "ROWS": max(_LEAST_DOT if is_decode else num_keys, next_power_of_2(group)),
        "KEYS": num_keys,
    }


def _with_dense_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()
