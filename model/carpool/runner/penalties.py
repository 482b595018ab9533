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
        self._prompts, self._answers = _TokenLists(), _TokenLists()

    def locate(self, scores: Tensor, rows: dict[int, Penalties]) -> tuple[Tensor, Tensor, int]:
        """Returns each token's place in the flattened scores, and which of `rows` it belongs to.

        The answers' tokens come first, and the third result is how many they are.
        """
        prompts, answers, answer_lengths, *_ = zip(*rows.values(), strict=True)
        offsets = [row * scores.shape[1] for row in rows]
        in_answers = self._answers.locate(answers, answer_lengths, offsets, scores.device)
        in_prompts = self._prompts.locate(prompts, [*map(len, prompts)], offsets, scores.device)
        index, owner = map(torch.cat, zip(in_answers, in_prompts, strict=True))
        return index, owner, sum(answer_lengths)


class _TokenLists:
    """Lists of tokens on the device. Their places are kept for as long as nothing changes."""

    def __init__(self) -> None:
        self._table: DeviceTable | None = None
        self._key: object = None
        self._located: tuple[Tensor, Tensor]

    def locate(
        self,
        lists: Sequence[list[int]],
        lengths: Sequence[int],
        offsets: list[int],
        device: torch.device,
    ) -> tuple[Tensor, Tensor]:
        # The table holds the lists, so their ids are not reused.
        key = [*map(id, lists)], lengths, offsets
        if key != self._key:
            self._key = None  # If gathering fails, the table may have let go of the old lists.
            self._located = self._gather([*lists], np.array(lengths), offsets, device)
            self._key = key
        return self._located

    def _gather(
        self, lists: list[list[int]], lengths: np.ndarray, offsets: list[int], device: torch.device
    ) -> tuple[Tensor, Tensor]:
        if not self._table or not self._table.fits(lists):  # It leaves room to grow.
            width = max(map(len, lists)) * 5 // 4 + 256
            self._table = DeviceTable(len(lists) * 5 // 4 + 8, width, device)
        starts = np.array(self._table.update(lists)) * self._table.values.shape[1]
        columns = np.stack([lengths, starts - (lengths.cumsum() - lengths), offsets])
        counts, shifts, row_offsets = upload(columns, device)
        total = int(lengths.sum())
        owner = torch.repeat_interleave(counts, output_size=total)
        places = shifts.index_select(0, owner).add_(torch.arange(total, device=device))
        tokens = self._table.values.view(-1).index_select(0, places)
        return row_offsets.index_select(0, owner).add_(tokens), owner


def apply_penalties(scores: Tensor, sampling: list[SamplingMetadata], seen: SeenTokens) -> None:
    """Changes the scores in place, in transformers' order.

    A token may be listed many times. Each time it is given the same value, so the order is free.
    """
    device, vocab_size = scores.device, scores.shape[1]
    flat = scores.view(-1)
    if penalised := {row: own.penalties for row, own in enumerate(sampling) if own.penalties}:
        index, owner, in_answers = seen.locate(scores, penalised)
        amounts = np.array([own[3:] for own in penalised.values()], np.float64)
        repetition, presence, frequency = upload(amounts, device).unbind(1)
        before, factor = flat.index_select(0, index), repetition.float().index_select(0, owner)
        # One of the two terms is zero. On a CPU, `torch.where` takes five times as long.
        lowered = before.clamp(max=0).mul_(factor).add_(before.clamp_(min=0).div_(factor))
        flat.scatter_(0, index, lowered)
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
