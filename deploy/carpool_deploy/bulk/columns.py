"""Finds a data set's columns by the names that a user gives them."""

from collections import Counter
from typing import Any

from carpool.errors import SetupError, quote
from carpool_deploy.bulk.csv_table import folded


class Columns:
    """The columns seen so far. A name matches in any case, unless that could mean two of them."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._folded_names: set[str] = set()
        self._ambiguous: set[str] = set()
        """Folded names that some record has in two spellings, such as Text and text."""

    def __len__(self) -> int:
        return len(self._names)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    def add(self, cells: dict[str, Any]) -> None:
        self._names |= dict.fromkeys(cells)
        folded_names = set(map(folded, cells))
        self._folded_names |= folded_names
        if len(folded_names) < len(cells):
            counts = Counter(map(folded, cells))
            self._ambiguous |= {name for name, count in counts.items() if count > 1}

    def has(self, name: str) -> bool:
        """Raises if the name fits several columns equally well."""
        if folded(name) in self._ambiguous and self._exact(name) not in self._names:
            spellings = [quote(each) for each in self._names if folded(each) == folded(name)]
            raise SetupError(
                f"the column {quote(name)} could be {' or '.join(spellings)}; give the exact name"
            )
        return folded(name) in self._folded_names

    def distinct(self) -> list[str]:
        """One name for each column, although records may differ in how they spell it."""
        by_identity = {
            name if folded(name) in self._ambiguous else folded(name): name for name in self._names
        }
        return list(by_identity.values())

    def cell(self, cells: dict[str, Any], name: str) -> Any:
        """A record's value in the named column, or `None`."""
        if name in cells or (wanted := folded(name)) in self._ambiguous:
            return cells.get(self._exact(name))
        if wanted not in self._folded_names:
            return None
        return next((value for key, value in cells.items() if folded(key) == wanted), None)

    def _exact(self, name: str) -> str:
        return name if name in self._names else name.strip()
