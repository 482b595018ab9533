"""Penalties, biases and masks, applied to the scores of many rows at once."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from carpool.plans.sampling import SamplingMetadata, TokenArray
from carpool.platform.devices import upload


def apply_penalties(scores: Tensor, sampling: list[SamplingMetadata]) -> None:
    """Changes the scores in place, in transformers' order."""
    device, vocab_size = scores.device, scores.shape[1]
    flat = scores.view(-1)
    repeated = [(row, tokens) for row, own in enumerate(sampling) for tokens in own.repeated]
    if repeated:
        index = upload(_flat_index(repeated, vocab_size), device)
        by_row = upload([own.repetition_penalty for own in sampling], device, torch.float32)
        penalty, seen = by_row[index // vocab_size], flat[index]
        flat[index] = torch.where(seen < 0, seen * penalty, seen / penalty)
    biases = [(row, bias) for row, own in enumerate(sampling) for bias in own.biases]
    if biases:
        index = upload(
            _flat_index([(row, bias.tokens) for row, bias in biases], vocab_size), device
        )
        amounts = np.concatenate([bias.amounts for _, bias in biases])
        flat.index_add_(0, index, upload(amounts, device))
    _apply_grammar_masks(scores, sampling)
    for row, own in enumerate(sampling):
        if own.forced:
            scores[row].fill_(-math.inf).index_fill_(0, upload(own.forced, device), 0)


def _flat_index(parts: Sequence[tuple[int, TokenArray]], vocab_size: int) -> TokenArray:
    return np.concatenate([tokens + row * vocab_size for row, tokens in parts])


def _apply_grammar_masks(scores: Tensor, sampling: list[SamplingMetadata]) -> None:
    masks = {row: own.allowed for row, own in enumerate(sampling) if own.allowed}
    if not masks:
        return
    packed = np.frombuffer(b"".join(masks.values()), np.uint8).reshape(len(masks), -1)
    allowed = np.unpackbits(packed, axis=1, count=scores.shape[1], bitorder="little")
    rows = upload(list(masks), scores.device)
    scores[rows] = scores[rows].masked_fill_(upload(allowed == 0, scores.device), -math.inf)
