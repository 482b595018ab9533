"""Penalties, biases and masks, applied to the scores of many rows at once."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from carpool.attention.device_table import DeviceTable
from carpool.plans.sampling import Penalties, SamplingMetadata, TokenArray
from carpool.platform.devices import upload


class SeenTokens:
    """The rows' prompts and answers on the device, for the penalties that count them."""

    def __init__(self) -> None:
        self._table: DeviceTable | None = None

    def locate(self, scores: Tensor, rows: dict[int, Penalties]) -> tuple[Tensor, Tensor, int]:
        """Returns each token's place in the flattened scores, and the number of its list.

        The lists are the rows' answers and then their prompts. The third result is how many of
        the tokens are in answers.
        """
        prompts, answers, answer_lengths, *_ = zip(*rows.values(), strict=True)
        lists, lengths = [*answers, *prompts], np.array([*answer_lengths, *map(len, prompts)])
        if not self._table or not self._table.fits(lists):  # It leaves room to grow.
            width = max(map(len, lists)) * 5 // 4 + 256
            self._table = DeviceTable(len(lists) * 5 // 4 + 8, width, scores.device)
        starts = np.array(self._table.update(lists)) * self._table.values.shape[1]
        offsets, total = np.array(list(rows) * 2) * scores.shape[1], int(lengths.sum())
        columns = np.stack([lengths, starts - (lengths.cumsum() - lengths), offsets])
        counts, shifts, row_offsets = upload(columns, scores.device)
        owner = torch.repeat_interleave(counts, output_size=total)
        places = shifts.index_select(0, owner).add_(torch.arange(total, device=scores.device))
        tokens = self._table.values.view(-1).index_select(0, places)
        return row_offsets.index_select(0, owner).add_(tokens), owner, sum(answer_lengths)


def apply_penalties(scores: Tensor, sampling: list[SamplingMetadata], seen: SeenTokens) -> None:
    """Changes the scores in place, in transformers' order.

    A token may be listed many times. Each time it is given the same value, so the order is free.
    """
    device, vocab_size = scores.device, scores.shape[1]
    flat = scores.view(-1)
    if penalised := {row: own.penalties for row, own in enumerate(sampling) if own.penalties}:
        index, owner, in_answers = seen.locate(scores, penalised)
        amounts = np.array([own[3:] for own in penalised.values()] * 2, np.float64)
        repetition, presence, frequency = upload(amounts, device).unbind(1)
        before, factor = flat.index_select(0, index), repetition.float().index_select(0, owner)
        flat.scatter_(0, index, torch.where(before < 0, before * factor, before / factor))
    _add_biases(scores, sampling)
    if penalised and amounts[:, 1:].any():
        index, owner = index[:in_answers], owner[:in_answers]
        counts = torch.empty_like(flat, dtype=torch.int32).index_fill_(0, index, 0)
        counts.index_add_(0, index, counts.new_ones(in_answers))
        flat[index] -= (presence[owner] + frequency[owner] * counts[index]).float()
    _apply_grammar_masks(scores, sampling)
    if forced := [(row, np.array(own.forced)) for row, own in enumerate(sampling) if own.forced]:
        scores.index_fill_(0, upload([row for row, _ in forced], device), -math.inf)
        flat.index_fill_(0, upload(_flat_index(forced, vocab_size), device), 0)


def _add_biases(scores: Tensor, sampling: list[SamplingMetadata]) -> None:
    device, vocab_size, flat = scores.device, scores.shape[1], scores.view(-1)
    # A row's biases are added one after another, since a GPU adds those of one call in any order.
    for turn in zip_longest(*[own.biases for own in sampling]):
        biases = [(row, bias) for row, bias in enumerate(turn) if bias]
        index = upload(
            _flat_index([(row, bias.tokens) for row, bias in biases], vocab_size), device
        )
        amounts = np.concatenate([bias.amounts for _, bias in biases])
        flat.index_add_(0, index, upload(amounts, device))


def _flat_index(parts: Sequence[tuple[int, TokenArray]], vocab_size: int) -> TokenArray:
    return np.concatenate([tokens + row * vocab_size for row, tokens in parts])


def _apply_grammar_masks(scores: Tensor, sampling: list[SamplingMetadata]) -> None:
    masks = {row: own.allowed for row, own in enumerate(sampling) if own.allowed}
    if not masks:
        return
    packed = np.frombuffer(bytearray().join(masks.values()), np.uint8).reshape(len(masks), -1, 1)
    bits = upload([1 << bit for bit in range(8)], scores.device, torch.uint8)
    is_banned = (upload(packed, scores.device) & bits == 0).flatten(1)
    is_banned = pad(is_banned, (0, scores.shape[1] - is_banned.shape[1]), value=True)
    rows = upload(list(masks), scores.device)
    scores[rows] = scores[rows].masked_fill_(is_banned, -math.inf)
