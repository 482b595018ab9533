"""A fast path is used only if it gives the plain model's logits on a few short sequences."""

import random
from typing import Any

import torch
from torch import Tensor

from carpool.batching.plans import PackedPlan, PaddedPlan, Span
from carpool.generation.runners.packed import PackedModel
from carpool.generation.runners.padded import PaddedModel

BLOCKS = 3
_LONG, _SHORT = 19, 5  # The long one crosses a block's edge.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


class Mismatch(Exception):
    pass


class SelfCheck:
    """Create it before the model is changed in any way."""

    def __init__(self, model: Any) -> None:
        self._tolerance = _TOLERANCE[model.dtype]
        self._has_encoder = model.config.is_encoder_decoder
        vocab = model.config.get_text_config(decoder=True).vocab_size
        ordinary = range(vocab // 4, vocab // 2)  # Special tokens sit at a vocabulary's ends.
        choose = random.Random(0).choices
        self._long, self._short = choose(ordinary, k=_LONG), choose(ordinary, k=_SHORT)
        # Each sequence's logits after its last two tokens.
        self._expected = [self._plain(model, row) for row in (self._long, self._short)]

    def packed(self, model: PackedModel) -> None:
        """Chunked prefill, two sequences in a pass, blocks out of order, and decode."""
        long, short, cut = self._long, self._short, _LONG // 2
        model.logits(PackedPlan([Span(long[:cut], 0, [2, 0], False)]))
        prefill = [Span(long[cut:-1], cut, [2, 0], True), Span(short[:-1], 0, [1], True)]
        first = model.logits(PackedPlan(prefill))
        decode = [Span(long[-1:], _LONG - 1, [2, 0], True), Span(short[-1:], _SHORT - 1, [1], True)]
        second = model.logits(PackedPlan(decode))
        self._compare(torch.stack([first, second], dim=1), torch.stack(self._expected))

    def padded(self, model: PaddedModel, may_pad: bool) -> None:
        """Two rows that start together and then swap places."""
        chosen = [0, 1] if may_pad else [0, 0]
        rows = [(self._long, self._short)[number] for number in chosen]
        starts = [row[-2:-1] if self._has_encoder else row[:-1] for row in rows]
        live = frozenset([0])
        first = model.logits(PaddedPlan(0, starts, rows if self._has_encoder else [], None, live))
        second = model.logits(PaddedPlan(0, [row[-1:] for row in rows[::-1]], [], [1, 0], live))
        expected = torch.stack([self._expected[number] for number in chosen])
        self._compare(torch.stack([first, second.flip(0)], dim=1), expected)

    def _plain(self, model: Any, row: list[int]) -> Tensor:
        ids = torch.tensor([row], device=model.device)
        decoder = {"decoder_input_ids": ids[:, -2:]} if self._has_encoder else {}
        logits: Tensor = model(input_ids=ids, use_cache=False, **decoder).logits[0, -2:]
        return logits

    def _compare(self, got: Tensor, expected: Tensor) -> None:
        got, expected = (x.float() - x.float().mean(dim=-1, keepdim=True) for x in (got, expected))
        error = ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()
        if not error <= self._tolerance:
            raise Mismatch(f"its logits differ from the plain model's by {error:.2%}")
