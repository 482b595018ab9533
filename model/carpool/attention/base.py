"""One packed pass: its tokens in a line, and where their keys and values belong."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from carpool.attention.kv_cache import KvCache
from carpool.plans.blocks import BLOCK_SIZE
from carpool.plans.forward import Span
from carpool.platform.devices import upload


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    softcap: float | None = None


class PackedBatch(ABC):
    def __init__(self, spans: list[Span], kv: KvCache, device: torch.device) -> None:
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
        self.layers_seen = 0
        self.windows_seen: set[int | None] = set()
        self.kv = kv

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """The next layer's attention. Tensors are [token, head, dimension]."""
        keys, values = self.kv.layer(self.layers_seen, key, value)
        self.layers_seen += 1
        self.windows_seen.add(options.window)
        self._write(key, value, keys, values)
        return self._read(query, keys, values, options)

    @abstractmethod
    def _write(self, key: Tensor, value: Tensor, keys: Tensor, values: Tensor) -> None: ...

    @abstractmethod
    def _read(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor: ...
