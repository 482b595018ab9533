"""Which KV blocks are in use, and which still hold a prefix worth reusing."""

import hashlib
from array import array
from collections import OrderedDict

from carpool.plans.blocks import BLOCK_SIZE
from carpool.scheduler.sequence import Row


class BlockPool:
    """Reference-counted blocks. A full block is keyed by all the tokens up to its end."""

    def __init__(self, size: int, resident: int | None = None, reuse_prefixes: bool = True) -> None:
        """Past `resident` blocks, old prefixes make way before untouched memory is taken."""
        self.size = size
        self._resident = size if resident is None else resident
        self._reuse_prefixes = reuse_prefixes
        self._touched = 0
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed but unheld, oldest first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - self._touched + len(self._blank) + len(self._idle)

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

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
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self.holders(block) + 1
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        # Tail first, so that the start of a prefix is the last part to be evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_by_block:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def cached_prefix(self, row: Row) -> list[int]:
        """Blocks that hold the row's start. The last token is left out: its logits are needed."""
        blocks = []
        for key in self._keys(row, (len(row.tokens) - 1) // BLOCK_SIZE):
            if key not in self._block_by_key:
                break
            blocks.append(self._block_by_key[key])
        return blocks

    def publish(self, row: Row, start: int, end: int) -> None:
        """Offers the blocks that computing tokens `start` to `end` will fill."""
        first, last = start // BLOCK_SIZE, end // BLOCK_SIZE
        if first == last:
            return
        for key, block in zip(self._keys(row, last)[first:], row.blocks[first:], strict=False):
            if key not in self._block_by_key:
                self._block_by_key[key] = block
                self._key_by_block[block] = key

    def forget_prefixes(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._block_by_key.clear()
        self._key_by_block.clear()

    def _keys(self, row: Row, count: int) -> list[bytes]:
        if not self._reuse_prefixes:
            return []
        keys = row.block_keys
        for start in range(len(keys) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
            tokens = array("i", row.tokens[start : start + BLOCK_SIZE]).tobytes()
            # Another hash for the salt, so that no salt can stand in for a prefix.
            before = keys[-1] if keys else hashlib.blake2s(row.salt.encode()).digest()
            keys.append(hashlib.sha256(before + tokens).digest())
        return keys[:count]
