"""A fast path is used only if it gives the plain model's logits on a few short sequences."""

import random
from typing import Any

import torch
from torch import Tensor

from carpool.plans.blocks import blocks_for
from carpool.plans.forward import PackedPlan, PaddedPlan, Span
from carpool.plans.sampling import SamplingFilters, SamplingMetadata
from carpool.runner.packed_model import PackedModel
from carpool.runner.padded_model import PaddedModel
from carpool.runner.sampler import sample

# The long sequence crosses a block's edge, and on a GPU the edge of a kernel's tile too.
_LONG = {"cpu": 19, "cuda": 83}
_SHORT = 5
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
TOLERANCE |= {torch.int16: 0.05, torch.int8: 0.3}


class Mismatch(Exception):
    pass


def check_native_sampler() -> None:
    filters = (
        SamplingFilters(0.7),
        SamplingFilters(top_k=9, min_p=0.1),
        SamplingFilters(top_p=0.9, typical_p=0.8),
    )
    draws = [SamplingMetadata(sampling, noise_key=key) for key, sampling in enumerate(filters * 4)]
    logits = 2 * torch.randn(len(draws), 300, generator=torch.Generator().manual_seed(0))
    native, plain = (
        [pick.token for picks in sample(logits.clone(), draws, natively) for pick in picks or ()]
        for natively in (True, False)
    )
    if native != plain:
        raise Mismatch("it draws other tokens than the plain sampler")


class SelfCheck:
    """Create it before the model is changed in any way."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.tolerance = TOLERANCE[dtype]
        self._has_encoder = model.config.is_encoder_decoder
        vocab = model.config.get_text_config(decoder=True).vocab_size
        ordinary = range(vocab // 4, vocab // 2)  # Special tokens sit at a vocabulary's ends.
        choose = random.Random(0).choices
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
        length = (
            min(_LONG[device.type], positions)
            if positions and positions > 0
            else _LONG[device.type]
        )
        self._long, self._short = choose(ordinary, k=length), choose(ordinary, k=_SHORT)
        self.blocks = blocks_for(length) + 1
        # Each sequence's logits after its last two tokens.
        self._expected = [self._plain(model, row, device) for row in (self._long, self._short)]

    def packed(self, model: PackedModel) -> None:
        """Chunked prefill, two sequences in a pass, blocks out of order, and decode."""
        long, short, cut = self._long, self._short, len(self._long) // 2
        blocks = list(range(self.blocks - 1, 0, -1))
        model.logits(PackedPlan([Span(long[:cut], 0, blocks, False)]))
        prefill = [Span(long[cut:-1], cut, blocks, True), Span(short[:-1], 0, [0], True)]
        first = model.logits(PackedPlan(prefill))
        decode = [
            Span(long[-1:], len(long) - 1, blocks, True),
            Span(short[-1:], _SHORT - 1, [0], True),
        ]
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

    @torch.no_grad()
    def _plain(self, model: Any, row: list[int], device: torch.device) -> Tensor:
        ids = torch.tensor([row], device=device)
        decoder = {"decoder_input_ids": ids[:, -2:]} if self._has_encoder else {}
        logits: Tensor = model(input_ids=ids, use_cache=False, **decoder).logits[0, -2:]
        return logits.cpu().clone()

    def _compare(self, got: Tensor, expected: Tensor) -> None:
        got, expected = (
            x.float() - x.float().mean(dim=-1, keepdim=True) for x in (got.cpu(), expected)
        )
        error = ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()
        if not error <= self.tolerance:
            raise Mismatch(f"its logits differ from the plain model's by {error:.2%}")
