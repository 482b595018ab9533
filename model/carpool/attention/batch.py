"""The tokens of one packed pass, as tensors."""

import torch

from carpool.plans.blocks import BLOCK_SIZE
from carpool.plans.forward import Span
from carpool.platform.devices import upload


class PackedBatch:
    """Every span's tokens in one line with no padding, and where each token's KV belongs.

    `ids`, `positions` and `slots` have one entry per token. `sampled` has the index of each
    sampled span's last token, in the order in which the spans were given.
    """

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        # Spans of a similar shape become neighbours, so that attention can take them together.
        order = sorted(range(len(spans)), key=lambda n: (len(spans[n].tokens), spans[n].end))
        self.spans = [spans[number] for number in order]
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        last_token = {}
        for number, span in zip(order, self.spans, strict=True):
            ids += span.tokens
            own = range(span.start, span.end)
            positions += own
            slots += [span.blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in own]
            last_token[number] = len(ids) - 1
        self.ids, self.positions, self.slots = upload([ids, positions, slots], device)
        sampled = [last_token[number] for number, span in enumerate(spans) if span.sampled]
        self.sampled = upload(sampled, device, torch.long)
