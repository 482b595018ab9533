"""Orders rows as long as a vocabulary. On a CPU, torch's own operations do it without SIMD."""

import numpy as np
import torch
from torch import Tensor

_CHUNK = 64


def largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns what `topk` would."""
    rows, width = scores.shape
    if count == 1 and scores.is_cpu:
        columns = torch.from_numpy(scores.numpy().argmax(axis=1, keepdims=True))
        return scores.gather(1, columns), columns
    if count == 1:
        return scores.max(dim=-1, keepdim=True)
    if not scores.is_cpu or width % _CHUNK or 4 * count * _CHUNK > width:
        return scores.topk(count)
    # The top scores can only lie in the strided chunks that have the top maxima.
    chunks = scores.view(rows, _CHUNK, -1).amax(dim=1).topk(count, sorted=False).indices
    columns = (chunks[:, None] + torch.arange(0, width, width // _CHUNK)[:, None]).flatten(1)
    values, places = scores.gather(1, columns).topk(count)
    return values, columns.gather(1, places)


def sort_descending(scores: Tensor) -> tuple[Tensor, Tensor]:
    if not scores.is_cpu:
        return scores.sort(descending=True)
    # NumPy sorts plain integers quickly, so each score and its column are packed into one.
    bits = scores.neg().numpy().view(np.int32)
    keys = (bits ^ (bits >> 31) & 0x7FFFFFFF).astype(np.int64) << 32 | np.arange(bits.shape[1])
    keys.sort(axis=1)
    columns = torch.from_numpy(keys & 0xFFFFFFFF)
    return scores.gather(1, columns), columns
