"""Attention over packed tokens and paged KV, in plain torch, for any device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from carpool.attention.base import AttentionBackend, AttentionOptions
from carpool.attention.batch import PackedBatch
from carpool.attention.kv_cache import KvCache
from carpool.plans.blocks import BLOCK_SIZE, blocks_for
from carpool.plans.forward import Span
from carpool.platform.devices import upload

# A call costs about as much as reading this many keys, so a group may waste that many.
_PADDING_PER_GROUP = 256
# This many gathered keys stay in the CPU's cache until they are read.
_KEYS_PER_GROUP = 4096


@dataclass(frozen=True)
class _Group:
    """Neighbouring spans with equally many queries and similarly many keys."""

    tokens: slice
    rows: int
    slots: Tensor
    mask: Tensor | None
    """It is added to the scores, and has the shape [row, 1, query, key]."""


class TorchAttentionBackend(AttentionBackend):
    """The portable back end. It gathers the keys of similar spans and calls SDPA on each group."""

    def __init__(self, batch: PackedBatch, kv: KvCache) -> None:
        super().__init__(batch, kv)
        self._groups: dict[int | None, list[_Group]] = {}

    def write_kv(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor) -> None:
        key_cache.index_copy_(0, self.batch.slots, key)
        value_cache.index_copy_(0, self.batch.slots, value)

    def compute(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, options: AttentionOptions
    ) -> Tensor:
        if options.window not in self._groups:
            self._groups[options.window] = _make_groups(self.batch.spans, options.window, query)
        outputs = [
            _attend_group(
                group, query[group.tokens], key_cache, value_cache, options.scale, options.softcap
            )
            for group in self._groups[options.window]
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend_group(
    group: _Group,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float,
    softcap: float | None,
) -> Tensor:
    tokens, heads, _ = query.shape
    kv_heads = key_cache.shape[1]
    key = (
        key_cache.index_select(0, group.slots)
        .view(group.rows, -1, *key_cache.shape[1:])
        .transpose(1, 2)
    )
    value = value_cache.index_select(0, group.slots).view(group.rows, -1, *value_cache.shape[1:])
    value = value.transpose(1, 2)
    is_decode = tokens == group.rows
    if is_decode:  # The heads that share a key act as its queries, so that it is read once.
        query = query.reshape(tokens, kv_heads, heads // kv_heads, -1)
    else:
        query = query.unflatten(0, (group.rows, -1)).transpose(1, 2)
    if softcap:
        output = _softcapped(query, key, value, group.mask, scale, softcap)
    else:
        output = scaled_dot_product_attention(
            query, key, value, group.mask, scale=scale, enable_gqa=query.shape[1] != kv_heads
        )
    return (output if is_decode else output.transpose(1, 2)).reshape(tokens, heads, -1)


def _softcapped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, softcap: float
) -> Tensor:
    query = query.unflatten(1, (key.shape[1], -1))
    scores = torch.tanh(query @ key[:, :, None].mT * (scale / softcap)) * softcap
    if mask is not None:
        scores += mask[:, None]
    weights = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype)
    return (weights @ value[:, :, None]).flatten(1, 2)


def _make_groups(spans: list[Span], window: int | None, like: Tensor) -> list[_Group]:
    runs: list[list[Span]] = []
    keys_in_run = 0
    for span in spans:  # The spans are sorted, so the last of a run is its longest.
        width = span.end - _first_key(span, window)
        padded = width * (len(runs[-1]) + 1) if runs else 0
        joins = (
            runs
            and len(span.tokens) == len(runs[-1][0].tokens)
            and (padded - keys_in_run - width) * len(span.tokens) <= _PADDING_PER_GROUP
            and padded <= _KEYS_PER_GROUP
        )
        if not joins:
            runs.append([])
            keys_in_run = 0
        runs[-1].append(span)
        keys_in_run += width
    groups, first_token = [], 0
    for run in runs:
        groups.append(_make_group(run, first_token, window, like))
        first_token = groups[-1].tokens.stop
    return groups


def _make_group(run: list[Span], first_token: int, window: int | None, like: Tensor) -> _Group:
    queries = len(run[0].tokens)
    bounds = [(_first_key(span, window), span.start, span.end) for span in run]
    widths = {end - first for first, _, end in bounds}
    first, start, end = upload(bounds, like.device).T.unsqueeze(-1)
    key_positions = first + torch.arange(max(widths), device=like.device)
    count = blocks_for(run[-1].end)
    table = [(span.blocks + [0] * count)[:count] for span in run]
    # Padding reads the row's own last key. Unwritten memory may hold NaN, which no mask hides.
    read = torch.minimum(key_positions, end - 1)
    blocks = upload(table, like.device).gather(1, read // BLOCK_SIZE)
    slots = (blocks * BLOCK_SIZE + read % BLOCK_SIZE).flatten()

    mask = None
    if queries > 1 or len(widths) > 1:
        query_positions = (start + torch.arange(queries, device=like.device))[:, None, :, None]
        hidden = key_positions[:, None, None, :] > query_positions
        if window:
            hidden |= key_positions[:, None, None, :] <= query_positions - window
        mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
    return _Group(slice(first_token, first_token + queries * len(run)), len(run), slots, mask)


def _first_key(span: Span, window: int | None) -> int:
    return max(0, span.start - window + 1) if window else 0
