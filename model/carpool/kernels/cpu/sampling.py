"""Draws single tokens on the native kernel."""

from ctypes import Structure, c_float, c_int64, c_uint64

import torch
from torch import Tensor

from carpool.kernels.cpu.library import kernels
from carpool.plans.sampling import SamplingMetadata


class _SamplingRow(Structure):
    _fields_ = (
        ("row", c_int64),
        ("top_k", c_int64),
        ("noise_key", c_uint64),
        *((name, c_float) for name in ("temperature", "top_p", "min_p", "typical_p")),
    )


def applies_to(draw: SamplingMetadata) -> bool:
    return draw.candidates == 1 and draw.sampling is not None and draw.sampling.min_kept == 1


def draw_tokens(scores: Tensor, draws: dict[int, SamplingMetadata]) -> Tensor:
    """A token for each of these rows of `scores`, or -1 where none is possible."""
    scores, tokens = scores.contiguous(), torch.empty(len(draws), dtype=torch.int64)
    vocab = scores.shape[1]
    described = [
        _SamplingRow(
            row, min(s.top_k, vocab), draw.noise_key, s.temperature, s.top_p, s.min_p, s.typical_p
        )
        for row, draw in draws.items()
        if (s := draw.sampling)
    ]
    array = (_SamplingRow * len(draws))(*described)
    sizes = len(draws), vocab, torch.get_num_threads()
    kernels().draw_tokens(scores.data_ptr(), array, tokens.data_ptr(), *sizes)
    return tokens
