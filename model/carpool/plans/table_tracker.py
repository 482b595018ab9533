"""Keeps a copy of lists that only grow up to date, on a device or a rank, by sending what is new.

Rows' blocks are such lists, and so are the tokens that their penalties count.
"""

from heapq import heappop, heappush
from typing import NamedTuple


class TableWrite(NamedTuple):
    """Values that take the place of whatever a row of the table has from `first` on."""

    row: int
    first: int
    values: list[int]


class TableTracker:
    """Gives each list a row of a table, and remembers how much of it the table has."""

    def __init__(self) -> None:
        # A list is known by its id, which cannot be reused while the list is held here.
        self._lists: dict[int, list[int]] = {}
        self._rows: dict[int, int] = {}
        self._lengths: dict[int, int] = {}
        self._free_rows: list[int] = []

    def update(self, lists: list[list[int]]) -> tuple[list[int], list[TableWrite]]:
        """Returns each list's row, and the writes that the table lacks. Other lists lose theirs."""
        keys = list(map(id, lists))
        current = dict(zip(keys, lists, strict=True))
        for key in self._lists.keys() - current.keys():
            heappush(self._free_rows, self._rows.pop(key))
        for key in current.keys() - self._lists.keys():
            self._rows[key] = heappop(self._free_rows) if self._free_rows else len(self._rows)
            self._lengths[key] = 0
        lengths = dict(zip(current, map(len, current.values()), strict=True))
        writes = [
            TableWrite(self._rows[key], known, current[key][known:])
            for key, length in lengths.items()
            if (known := self._lengths[key]) < length or not known
        ]
        self._lists, self._lengths = current, lengths
        return [self._rows[key] for key in keys], writes


def apply_writes(table: dict[int, list[int]], writes: list[TableWrite]) -> None:
    """Updates a copy that is itself made of lists that only grow."""
    for row, first, values in writes:
        if first:
            table[row] += values
        else:
            table[row] = values
