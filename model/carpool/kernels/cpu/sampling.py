"""Samples single tokens on the native kernel, which needs no sort."""

import torch
from torch import Tensor

from carpool.kernels.cpu.library import kernels
from carpool.kernels.cpu.structs import SamplingRow
from carpool.plans.sampling import SamplingMetadata


def sample_tokens(scores: Tensor, rows: dict[int, SamplingMetadata]) -> Tensor:
    """Returns a token for each of these rows of `scores`, or -1 where none is possible."""
    scores = scores.contiguous()
    vocab_size = scores.shape[1]
    structs = (SamplingRow * len(rows))()
    for number, (row, metadata) in enumerate(rows.items()):
        filters = metadata.filters
        assert filters
        structs[number] = SamplingRow(
            row=row,
            top_k=min(filters.top_k, vocab_size),
            noise_key=metadata.noise_key,
            temperature=filters.temperature,
            top_p=filters.top_p,
            min_p=filters.min_p,
            typical_p=filters.typical_p,
        )
    tokens = torch.empty(len(rows), dtype=torch.int64)
    threads = torch.get_num_threads()
    kernels().sample_tokens(
        scores.data_ptr(), structs, tokens.data_ptr(), len(rows), vocab_size, threads
    )
    return tokens
