"""The tensors behind the block pool."""

from torch import Tensor

from carpool.plans.blocks import BLOCK_SIZE
from carpool.platform.devices import upload


class KvCache:
    """Keys and values per layer, as [slot, head, dimension].

    A layer takes its shape from the first keys it is given, so uneven shards and unusual
    architectures need no description. Memory is not cleared: a CPU maps a page on first use.
    The native kernels order each block's contents in their own way.
    """

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.layers: list[tuple[Tensor, Tensor]] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0].nbytes for layer in self.layers for tensor in layer)

    def layer(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if number == len(self.layers):
            slots = self.blocks * BLOCK_SIZE
            self.layers.append(
                (key.new_empty(slots, *key.shape[1:]), value.new_empty(slots, *value.shape[1:]))
            )
        return self.layers[number]

    def resized(self, blocks: int) -> "KvCache":
        """An empty pool for the same layers."""
        pool = KvCache(blocks)
        for number, (key, value) in enumerate(self.layers):
            pool.layer(number, key, value)
        return pool

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        if not copies:
            return
        sources, targets = upload(copies, self.layers[0][0].device).unbind(1)
        for layer in self.layers:
            for tensor in layer:
                by_block = tensor.view(self.blocks, -1)
                by_block.index_copy_(0, targets, by_block.index_select(0, sources))
