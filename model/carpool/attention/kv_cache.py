"""The tensors behind the scheduler's block pool."""

import math

from torch import Tensor

from carpool.attention.device_table import DeviceTable
from carpool.plans.blocks import BLOCK_SIZE
from carpool.platform.devices import upload


class KvCache:
    """Keys and values for each layer, as [slot, head, dimension].

    A layer takes its shape from the first keys it is given, so uneven shards and unusual
    architectures need no description. Memory is not cleared, so a CPU maps a page on first use.
    A back end may order the contents of a block in its own way.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.table: DeviceTable | None = None
        """It lasts from pass to pass, for a back end that reads block lists on the device."""

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0].nbytes for layer in self.layers for tensor in layer)

    def layer(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if number == len(self.layers):
            slots = self.num_blocks * BLOCK_SIZE
            self.layers.append(
                (key.new_empty(slots, *key.shape[1:]), value.new_empty(slots, *value.shape[1:]))
            )
        return self.layers[number]

    def resized(self, num_blocks: int) -> "KvCache":
        """Returns an empty cache for the same layers."""
        cache = KvCache(num_blocks)
        for number, (key, value) in enumerate(self.layers):
            cache.layer(number, key, value)
        return cache

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        if not copies:
            return
        sources, targets = upload(copies, self.layers[0][0].device).unbind(1)
        for layer in self.layers:
            for tensor in layer:
                by_block = tensor.view(self.num_blocks, -1)
                by_block.index_copy_(0, targets, by_block.index_select(0, sources))

    def poison(self, num_blocks: int) -> None:
        """Fills the first blocks with NaN, so that a check notices a read of unwritten slots."""
        for layer in self.layers:
            for tensor in layer:
                tensor[: num_blocks * BLOCK_SIZE] = math.nan
