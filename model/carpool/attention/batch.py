"""The tokens of one packed pass, as tensors."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from carpool.plans.blocks import BLOCK_SIZE
from carpool.plans.forward import Span
from carpool.platform.devices import upload

NO_SLOT = -1


class PackedBatch:
    """Every span's tokens in one line, and where each token's KV belongs.

    `ids`, `positions` and `slots` have one entry per token. `sampled` has the index of each
    sampled span's last token, in the order of the spans as given. All are views of `values`.
    """

    def __init__(
        self, spans: list[Span], device: torch.device, min_tokens: int = 0, min_sampled: int = 0
    ) -> None:
        """A CUDA graph has a fixed size, and filler tokens with no slot make up the difference."""
        tokens, starts, _, is_sampled = zip(*spans, strict=True)
        lengths, firsts = np.array([list(map(len, tokens)), starts])
        # Spans of a similar shape become neighbours, so that attention can take them together.
        order = np.lexsort((firsts, lengths))
        self.spans = [spans[number] for number in order.tolist()]
        self.lengths, self.starts = lengths[order], firsts[order]
        """Each span's number of tokens, and the position of its first."""
        ends = self.lengths.cumsum()
        self.offsets = ends - self.lengths
        self.num_tokens = count = int(ends[-1])
        last_tokens = (ends - 1)[order.argsort()][np.array(is_sampled)]
        self.num_sampled = len(last_tokens)

        size = max(count, min_tokens)
        values = np.zeros(3 * size + max(self.num_sampled, min_sampled), np.int64)
        ids, positions, slots = values[: 3 * size].reshape(3, size)
        ids[:count] = list(chain.from_iterable([span.tokens for span in self.spans]))
        positions[:count] = np.arange(count) + (self.starts - self.offsets).repeat(self.lengths)
        slots[:count], slots[count:] = self._slots(positions[:count]), NO_SLOT
        values[3 * size :][: self.num_sampled] = last_tokens
        self.values = upload(values, device)
        sizes = [size, size, size, len(values) - 3 * size]
        self.ids, self.positions, self.slots, self.sampled = self.values.split_with_sizes(sizes)

    def fill_pending_tokens(self, last_tokens: Tensor) -> None:
        sampled = last_tokens[self.ids.bitwise_not().clamp_(min=0)]
        torch.where(self.ids < 0, sampled, self.ids, out=self.ids)

    def _slots(self, positions: np.ndarray) -> np.ndarray:
        """It reads only the blocks that the pass writes to, however long the contexts are."""
        firsts, ends = self.starts // BLOCK_SIZE, -(-(self.starts + self.lengths) // BLOCK_SIZE)
        bounds = zip(self.spans, firsts.tolist(), ends.tolist(), strict=True)
        blocks = np.array(
            [block for span, first, end in bounds for block in span.blocks[first:end]]
        )
        shifts = ((ends - firsts).cumsum() - ends).repeat(self.lengths)
        slots: np.ndarray = blocks[positions // BLOCK_SIZE + shifts] * BLOCK_SIZE
        slots += positions % BLOCK_SIZE
        return slots
