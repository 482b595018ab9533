"""Paged attention for GPUs. One kernel serves prompt chunks and decoding rows alike."""

# mypy: ignore-errors
# Triton reads these functions' source, and takes annotations as instructions of its own.

import triton
import triton.language as tl


@triton.jit
def write_kv(
    key,
    value,
    keys,
    values,
    slots,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One program per token. A negative slot is a graph's filler row."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    column = tl.arange(0, WIDTH)
    head, dimension = column // HEAD_SIZE, column % HEAD_SIZE
    is_real = head < KV_HEADS
    if slot >= 0:
        target = slot * (KV_HEADS * HEAD_SIZE) + column
        source = key + token * key_token_stride + head * key_head_stride + dimension
        tl.store(keys + target, tl.load(source, mask=is_real), mask=is_real)
        source = value + token * value_token_stride + head * value_head_stride + dimension
        tl.store(values + target, tl.load(source, mask=is_real), mask=is_real)


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    output,
    query,
    keys,
    values,
    tiles,
    table,
    table_stride,
    query_token_stride,
    query_head_stride,
    scale,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One program per tile and KV head. A tile's rows are its tokens times the head's group."""
    tile = tiles + tl.program_id(0) * 4
    first_token, token_count = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    first_position, blocks = tl.load(tile + 2), table + tl.load(tile + 3) * table_stride
    kv_head = tl.program_id(1)

    row = tl.arange(0, ROWS)
    token, head = first_token + row // GROUP, kv_head * GROUP + row % GROUP
    position = first_position + row // GROUP
    dimension = tl.arange(0, PADDED_HEAD_SIZE)
    in_head = dimension < HEAD_SIZE
    is_real = (row // GROUP < token_count)[:, None] & in_head[None, :]
    source = query + (token * query_token_stride + head * query_head_stride)[:, None]
    queries = tl.load(source + dimension[None, :], mask=is_real, other=0.0)

    # A running softmax. The maximum starts finite, because a row may see no key for a while.
    maximum = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, PADDED_HEAD_SIZE], tl.float32)
    end = first_position + token_count
    start = 0
    if WINDOW > 0:
        start = tl.maximum(first_position - WINDOW + 1, 0)
    for first_key in range(start, end, KEYS):
        key_position = first_key + tl.arange(0, KEYS)
        exists = key_position < end
        block = tl.load(blocks + key_position // BLOCK_SIZE, mask=exists, other=0).to(tl.int64)
        slot = block * BLOCK_SIZE + key_position % BLOCK_SIZE
        place = ((slot * KV_HEADS + kv_head) * HEAD_SIZE)[:, None] + dimension[None, :]
        # Masked loads, because unwritten memory may hold NaN.
        is_written = exists[:, None] & in_head[None, :]
        key = tl.load(keys + place, mask=is_written, other=0.0)
        value = tl.load(values + place, mask=is_written, other=0.0)

        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 / (1 + tl.exp(scores * (-2 / SOFTCAP))) - 1)  # tanh
        distance = position[:, None] - key_position[None, :]
        is_visible = distance >= 0
        if WINDOW > 0:
            is_visible = is_visible & (distance < WINDOW)
        scores = tl.where(is_visible, scores, float("-inf"))

        new_maximum = tl.maximum(maximum, tl.max(scores, axis=1))
        weights = tl.exp(scores - new_maximum[:, None])
        decay = tl.exp(maximum - new_maximum)
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        result = result * decay[:, None] + weighted
        maximum = new_maximum

    result = result / tl.maximum(total, 1e-30)[:, None]
    target = output + ((token * (KV_HEADS * GROUP) + head) * HEAD_SIZE)[:, None]
    tl.store(target + dimension[None, :], result.to(output.dtype.element_ty), mask=is_real)
