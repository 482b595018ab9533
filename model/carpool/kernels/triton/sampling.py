"""Samples as `cpu/sampling.h` does: with no sort, one program per row, and the same noise.

A token's gap is how far its log-probability is below the best one's. Each filter keeps the tokens
whose gap is near enough to some centre, so it only has to find that distance.
"""

# mypy: ignore-errors
# Triton reads these functions' source, and takes annotations as instructions of its own.

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from carpool.plans.sampling import SamplingMetadata
from carpool.platform.devices import upload

_MOST_COLUMNS = 2048
_LARGEST = tl.constexpr(2.0**127)
_LARGEST_BITS = tl.constexpr(0x7F000000)
# A search tries this many distances each time it reads the row.
_WAYS = tl.constexpr(8)


@triton.jit
def _row_maximum(row, vocab_size, COLUMNS: tl.constexpr):
    best = tl.full([COLUMNS], float("-inf"), tl.float32)
    for first in range(0, vocab_size, COLUMNS):
        token = first + tl.arange(0, COLUMNS)
        best = tl.maximum(best, tl.load(row + token, token < vocab_size, float("-inf")))
    return tl.max(best)


@triton.jit
def _gaps(row, token, vocab_size, best, temperature):
    return (best - tl.load(row + token, token < vocab_size, float("-inf"))) / temperature


@triton.jit
def _mass_and_mean_gap(row, vocab_size, best, temperature, limit, COLUMNS: tl.constexpr):
    mass, weighted = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for first in range(0, vocab_size, COLUMNS):
        gap = _gaps(row, first + tl.arange(0, COLUMNS), vocab_size, best, temperature)
        weight = tl.where(gap <= limit, tl.exp(-gap), 0.0)
        mass += weight
        weighted += tl.where(gap <= limit, gap, 0.0) * weight
    return tl.sum(mass), tl.sum(weighted) / tl.sum(mass)


@triton.jit
def _least_distance(
    row, vocab_size, best, temperature, limit, centre, amount,
    COUNTS_TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Returns the least distance from `centre` within which the kept tokens have `amount`.

    It searches the bits, which are in the same order as the floats when none is negative.
    """
    low, high = 0, _LARGEST_BITS.value
    while low < high:
        step = (high - low) // _WAYS + 1
        trials = tl.minimum(low + step * tl.arange(1, _WAYS + 1) - 1, high)
        distances = trials.to(tl.float32, bitcast=True)
        sums = tl.zeros([_WAYS, COLUMNS], tl.float32)
        for first in range(0, vocab_size, COLUMNS):
            gap = _gaps(row, first + tl.arange(0, COLUMNS), vocab_size, best, temperature)
            weight = tl.where(gap <= limit, 1.0 if COUNTS_TOKENS else tl.exp(-gap), 0.0)
            sums += tl.where(
                tl.abs(gap - centre)[None, :] <= distances[:, None], weight[None, :], 0.0
            )
        totals = tl.sum(sums, 1)
        is_enough = (totals >= amount) & (totals > 0)
        high = tl.min(tl.where(is_enough, trials, high))
        low = tl.max(tl.where(is_enough, low, trials + 1))
    return tl.cast(high, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _gumbel_noise(key, token):
    """This is `runner/noise.py`."""
    state = token.to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64, bitcast=True)
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    uniform = ((state >> 41).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def sample_rows(tokens, scores, integers, floats, vocab_size, COLUMNS: tl.constexpr):
    own_integers, own_floats = integers + tl.program_id(0) * 3, floats + tl.program_id(0) * 4
    row, top_k = scores + tl.load(own_integers) * vocab_size, tl.load(own_integers + 1)
    temperature, top_p = tl.load(own_floats), tl.load(own_floats + 1)
    widest_gap, typical_p = tl.load(own_floats + 2), tl.load(own_floats + 3)
    best = _row_maximum(row, vocab_size, COLUMNS)
    shape = row, vocab_size, best, temperature

    limit, centre, radius = _LARGEST.value, 0.0, _LARGEST.value
    if top_k > 0:
        limit = _least_distance(*shape, limit, 0.0, top_k.to(tl.float32), True, COLUMNS)
    if top_p < 1:
        mass, _ = _mass_and_mean_gap(*shape, limit, COLUMNS)
        limit = tl.minimum(limit, _least_distance(*shape, limit, 0.0, top_p * mass, False, COLUMNS))
    limit = tl.minimum(limit, widest_gap)
    if typical_p < 1:  # A gap and the mean gap are the surprise and the entropy, less one constant.
        mass, centre = _mass_and_mean_gap(*shape, limit, COLUMNS)
        radius = _least_distance(*shape, limit, centre, typical_p * mass, False, COLUMNS)

    top = tl.full([COLUMNS], float("-inf"), tl.float32)
    winners, key = tl.full([COLUMNS], -1, tl.int32), tl.load(own_integers + 2)
    for first in range(0, vocab_size, COLUMNS):
        token = first + tl.arange(0, COLUMNS)
        gap = _gaps(row, token, vocab_size, best, temperature)
        score = _gumbel_noise(key, token) - gap
        wins = (gap <= limit) & (tl.abs(gap - centre) <= radius) & (score > top)
        top, winners = tl.where(wins, score, top), tl.where(wins, token, winners)
    tl.store(tokens + tl.program_id(0), tl.min(tl.where(top == tl.max(top), winners, vocab_size)))


@triton.jit
def log_softmax_rows(output, scores, vocab_size, COLUMNS: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * vocab_size
    best = _row_maximum(scores + start, vocab_size, COLUMNS)
    mass, _ = _mass_and_mean_gap(scores + start, vocab_size, best, 1.0, _LARGEST, COLUMNS)
    for first in range(0, vocab_size, COLUMNS):
        token = first + tl.arange(0, COLUMNS)
        gap = _gaps(scores + start, token, vocab_size, best, 1.0)
        tl.store(output + start + token, -gap - tl.log(mass), token < vocab_size)


def sample_tokens(scores: Tensor, rows: dict[int, SamplingMetadata]) -> Tensor:
    """Returns a token for each of these rows of `scores`, or -1 where none is possible."""
    device, vocab_size = scores.device, scores.shape[1]
    integers = [
        (row, own.filters.top_k if own.filters.top_k < vocab_size else 0, own.noise_key)
        for row, own in rows.items()
    ]
    floats = [
        (f.temperature, f.top_p, -math.log(f.min_p) if f.min_p else math.inf, f.typical_p)
        for f in [own.filters for own in rows.values()]
    ]
    tokens = torch.empty(len(rows), dtype=torch.int64, device=device)
    sample_rows[(len(rows),)](
        tokens, scores.contiguous(), upload(integers, device),
        upload(floats, device, torch.float32),
        vocab_size, _columns(vocab_size), num_warps=16,
    )  # fmt: skip
    return tokens


def log_softmax(scores: Tensor) -> Tensor:
    """torch's own adds a row up in an order that depends on the row's address."""
    (rows, vocab_size), output = scores.shape, scores.new_empty(scores.shape)
    log_softmax_rows[(rows,)](
        output, scores.contiguous(), vocab_size, _columns(vocab_size), num_warps=16
    )
    return output


def _columns(vocab_size: int) -> int:
    return min(_MOST_COLUMNS, triton.next_power_of_2(vocab_size))
