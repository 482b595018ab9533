"""The steps between a decoder layer's products. Each is one kernel, with a row per program."""

# mypy: ignore-errors
# Triton reads these functions' source, and takes annotations as instructions of its own.

import triton
import triton.language as tl
from torch import Tensor

_ACTIVATION_COLUMNS = 1024


@triton.jit
def _rms_scale(squares, size, epsilon):
    return tl.rsqrt(squares / size + epsilon)


@triton.jit
def add_and_norm(output, hidden, update, weight, epsilon, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    place, exists = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    row = tl.load(hidden + place, exists, 0.0)
    if update is not None:
        row = (row.to(tl.float32) + tl.load(update + place, exists, 0.0)).to(row.dtype)
        tl.store(hidden + place, row, exists)
    row = row.to(tl.float32)
    row *= _rms_scale(tl.sum(row * row), SIZE, epsilon)
    tl.store(output + place, row * tl.load(weight + column, exists, 0.0), exists)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate_and_write(
    qkv, keys, values, slots, cos, sin, query_norm, key_norm, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    """Its second grid axis picks the queries, which stay in place, or the keys and values."""
    token, is_key = tl.program_id(0).to(tl.int64), tl.program_id(1) == 1
    half: tl.constexpr = HEAD_SIZE // 2
    head, dimension = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    in_half, within = dimension < half, head * HEAD_SIZE + dimension
    exists = (head < tl.where(is_key, KV_HEADS, HEADS)) & in_half
    source = (
        qkv + (token * (HEADS + 2 * KV_HEADS) + tl.where(is_key, HEADS, 0)) * HEAD_SIZE + within
    )
    first = tl.load(source, exists, 0.0).to(tl.float32)
    second = tl.load(source + half, exists, 0.0).to(tl.float32)
    if query_norm is not None:
        norm = key_norm if is_key else query_norm
        scale = _rms_scale(tl.sum(first * first + second * second, 1), HEAD_SIZE, epsilon)[:, None]
        first *= scale * tl.load(norm + dimension, in_half, 0.0)
        second *= scale * tl.load(norm + half + dimension, in_half, 0.0)
    cosine = tl.load(cos + token * HEAD_SIZE + dimension, in_half, 0.0).to(tl.float32)
    sine = tl.load(sin + token * HEAD_SIZE + dimension, in_half, 0.0).to(tl.float32)
    first, second = first * cosine - second * sine, second * cosine + first * sine
    slot = tl.load(slots + token)
    if not is_key:
        tl.store(source, first, exists)
        tl.store(source + half, second, exists)
    elif slot >= 0:  # A graph's filler row has no slot.
        target, value = slot * (KV_HEADS * HEAD_SIZE) + within, source + KV_HEADS * HEAD_SIZE
        tl.store(keys + target, first, exists)
        tl.store(keys + target + half, second, exists)
        tl.store(values + target, tl.load(value, exists), exists)
        tl.store(values + target + half, tl.load(value + half, exists), exists)


@triton.jit
def silu_and_multiply(output, gate_up, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source, exists = gate_up + row * 2 * SIZE + column, column < SIZE
    gate = tl.load(source, exists, 0.0).to(tl.float32)
    activated = gate / (1 + tl.exp(-gate)) * tl.load(source + SIZE, exists, 0.0)
    tl.store(output + row * SIZE + column, activated, exists)


def add_norm(hidden: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `update` to `hidden` in place, and returns the RMS norm of the sum."""
    rows, size = hidden.shape
    output, width = hidden.new_empty(rows, size), triton.next_power_of_2(size)
    warps = min(16, max(1, width // 512))
    add_and_norm[(rows,)](output, hidden, update, weight, epsilon, size, width, num_warps=warps)
    return output


def rotate_write(
    qkv: Tensor,
    caches: tuple[Tensor, Tensor],
    slots: Tensor,
    rotation: tuple[Tensor, Tensor],
    norms: tuple[Tensor, Tensor] | tuple[None, None],
    epsilon: float,
) -> None:
    """Norms and rotates queries and keys, and stores keys and values. `qkv` is [token, head, -]."""
    (tokens, all_heads, head_size), kv_heads = qkv.shape, caches[0].shape[1]
    heads = all_heads - 2 * kv_heads
    padded = triton.next_power_of_2(heads), triton.next_power_of_2(head_size // 2)
    rotate_and_write[(tokens, 2)](
        qkv, *caches, slots, *rotation, *norms, epsilon, heads, kv_heads, head_size, *padded
    )


def silu_multiply(gate_up: Tensor) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    output, grid = gate_up.new_empty(rows, size), (rows, triton.cdiv(size, _ACTIVATION_COLUMNS))
    silu_and_multiply[grid](output, gate_up, size, _ACTIVATION_COLUMNS)
    return output
