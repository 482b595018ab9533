"""Which KV blocks are in use, and which still hold a prefix worth reusing."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from carpool.plans.blocks import BLOCK_SIZE
from carpool.scheduler.sequence import Row


class BlockPool:
    """Reference-counted KV blocks, and the prefix cache over them.

    A full block is keyed by all the tokens up to its end. One that has a key but no holder is
    idle: it counts as free, and is reused if its prefix comes again first.
    """

    def __init__(self, size: int, resident: int | None = None, reuse_prefixes: bool = True) -> None:
        """Past `resident` blocks, idle ones are evicted before untouched memory is taken."""
        self.size = size
        self._resident = size if resident is None else resident
        self._reuse_prefixes = reuse_prefixes
        self._touched = 0
        self._holders: Counter[int] = Counter()
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # The oldest comes first.
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - self._touched + len(self._blank) + len(self._idle)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(map(self._idle.__contains__, blocks))

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._idle and self._touched >= min(self._resident, self.size):
            block, _ = self._idle.popitem(last=False)
            del self._block_by_key[self._key_by_block.pop(block)]
        else:
            assert self._touched < self.size, "the caller must check `free` first"
            block = self._touched
            self._touched += 1
        self._holders[block] = 1
        return block

    def share(self, blocks: list[int]) -> list[int]:
        for block in filter(self._idle.__contains__, blocks):
            del self._idle[block]
        self._holders.update(blocks)
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        # The tail goes first, so that the start of a prefix is the last part to be evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            self._holders.pop(block)
            if block in self._key_by_block:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def cached_prefix(self, row: Row) -> list[int]:
        """Returns the blocks that hold the row's start, short of the token that needs logits."""
        keys = self._keys(row, (len(row.tokens) - 1) // BLOCK_SIZE)
        found = takewhile(self._block_by_key.__contains__, keys)
        return list(map(self._block_by_key.__getitem__, found))

    def publish(self, row: Row, start: int, end: int) -> None:
        """Offers the blocks that computing tokens `start` to `end` will fill."""
        first, last = start // BLOCK_SIZE, end // BLOCK_SIZE
        if first == last:
            return
        for key, block in zip(self._keys(row, last)[first:], row.blocks[first:], strict=False):
            if key not in self._block_by_key:
                self._block_by_key[key] = block
                self._key_by_block[block] = key

    def unpublish(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if key := self._key_by_block.pop(block, None):
                del self._block_by_key[key]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def forget_prefix(self, row: Row) -> None:
        self.unpublish(self.cached_prefix(row))

    def forget_all_prefixes(self) -> None:
        self.unpublish(list(self._key_by_block))

    def _keys(self, row: Row, count: int) -> list[bytes]:
        if not self._reuse_prefixes:
            return []
        keys = row.block_keys
        for start in range(len(keys) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
            tokens = array("i", row.tokens[start : start + BLOCK_SIZE]).tobytes()
            # The salt has another hash function, so that no salt can stand in for a prefix.
            before = keys[-1] if keys else hashlib.blake2s(row.salt.encode()).digest()
            keys.append(hashlib.sha256(before + tokens).digest())
        return keys[:count]
