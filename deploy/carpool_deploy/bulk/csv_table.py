"""Reads CSV as spreadsheets and people save it. Every value stays text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from carpool.errors import BadRequest, CarpoolError
from carpool.protocol.records import CsvRow, CsvSplitter, Line

_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER_HINT = re.compile(r'"?sep=(.)"?')
_SAMPLE_LINES = 200
_MAX_TITLE_ROWS = 19


@dataclass(frozen=True)
class Expectations:
    """What is known of a CSV before it is opened."""

    has_header: bool
    skip_lines: int
    delimiter: str
    """The one that the file's name suggests."""
    column_sets: Sequence[Sequence[str]]
    """A header that can be used names every column of one of these."""
    are_columns_stated: bool


@dataclass(frozen=True)
class Heading:
    """What was found at the top of a CSV, for the user to be told."""

    title_lines: Sequence[int] = ()
    other_header_line: int | None = None
    """A line that is read as data, although it names an input column and the header does not."""


@dataclass(frozen=True)
class _Layout:
    """One way to read the first rows: at a delimiter, and with some number of title rows."""

    delimiter: str
    title: list[CsvRow]
    columns: list[str]
    score: tuple[int, ...]
    """The best has a usable header, then the shortest title, then even rows, then most columns."""
    other_header_line: int | None = None


class CsvTable:
    """A CSV whose delimiter and header have been found from its first lines.

    `csv.Sniffer` cannot do this, because it takes punctuation in one column of prose for a
    delimiter, and it knows nothing of titles.
    """

    def __init__(self, lines: Iterator[Line], expected: Expectations, max_chars: int) -> None:
        self._expected = expected
        self._max_chars = max_chars
        lines = islice(lines, expected.skip_lines, None)
        sample = list(islice(lines, _SAMPLE_LINES))
        delimiters = list(dict.fromkeys(expected.delimiter + _DELIMITERS))
        if sample and (hint := _EXCEL_DELIMITER_HINT.fullmatch(sample[0].text)):
            delimiters, sample = [hint[1]], sample[1:]
        layouts = (self._layout_at(delimiter, sample) for delimiter in delimiters)
        self._layout = max(layouts, key=lambda layout: layout.score)
        self._lines = chain(sample, lines)

    @property
    def heading(self) -> Heading:
        return Heading([row.number for row in self._layout.title], self._layout.other_header_line)

    def rows(self) -> Iterator[tuple[int, dict[str, str], CarpoolError | None]]:
        """Each data row's line number, cells by column, and error."""
        delimiter, columns = self._layout.delimiter, self._layout.columns
        num_above = len(self._layout.title) + 1 if self._expected.has_header else 0
        for row in islice(self._split(self._lines, delimiter), num_above, None):
            cells, error = row.cells[: len(columns)], row.error
            if (width := _width(row)) > len(columns):
                error = error or BadRequest(
                    f"the row has {width} cells and the header {len(columns)}; put a text with "
                    f"{delimiter!r} in quotes"
                )
                cells[-1] = delimiter.join(row.cells[len(columns) - 1 :])
            yield row.number, dict(zip_longest(columns, cells, fillvalue="")), error

    def _split(self, lines: Iterable[Line], delimiter: str) -> Iterator[CsvRow]:
        splitter = CsvSplitter(self._max_chars, delimiter)
        rows = chain(chain.from_iterable(map(splitter.feed, lines)), splitter.finish())
        return (row for row in rows if row.error or _width(row))

    def _layout_at(self, delimiter: str, sample: list[Line]) -> _Layout:
        rows = list(self._split(sample, delimiter))
        usual = _usual_length(rows)
        if not rows or not self._expected.has_header:
            columns = ["inputs"] if usual == 1 else _distinct_names([""] * usual)
            return _Layout(delimiter, [], columns, (False, 0, usual > 1, usual))
        position = self._header_position(rows, delimiter)
        header = rows[position]
        is_usable = self._is_usable(header)
        is_table = 1 < len(header.cells) == usual
        score = (is_usable, -position if is_usable else 0, is_table, len(header.cells))
        other = None if is_usable else self._first_naming_a_column(rows[position:])
        other_line = other.number if other and other is not header else None
        return _Layout(delimiter, rows[:position], _column_names(header), score, other_line)

    def _first_naming_a_column(self, rows: list[CsvRow]) -> CsvRow | None:
        known = {folded(name) for names in self._expected.column_sets for name in names}
        top = rows[: _MAX_TITLE_ROWS + 1]
        return next((row for row in top if known.intersection(map(folded, row.cells))), None)

    def _header_position(self, rows: list[CsvRow], delimiter: str) -> int:
        for position, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
            if self._is_usable(row) and self._may_be_header(rows, position):
                return position
        if delimiter != self._expected.delimiter and not self._expected.are_columns_stated:
            return 0  # One column of prose or code may well have this character in every row.
        # No header can be used as it is. The likeliest is chosen, for the user to pick a column.
        needed = min(2, _usual_length(rows))
        for position, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
            if _width(row) >= needed:
                return position
        return 0

    def _may_be_header(self, rows: list[CsvRow], position: int) -> bool:
        """Whether the rows above this one are a title, and so cannot be data."""
        if position == 0:
            return True
        header, below = rows[position], rows[position + 1 :]
        title_cells = max(map(_num_filled, rows[:position]))
        if title_cells < min(_width(header), _usual_length(below)):
            return True
        # The first row is never data. If a blank line sets it apart and it is of no use as a
        # header, it is a title even though it has a comma in it.
        is_set_apart = position == 1 and header.number > rows[0].number + 1
        is_table_below = bool(below) and below[0].number == header.number + 1
        is_of_no_use = _width(rows[0]) > 1 or self._expected.are_columns_stated
        return is_set_apart and is_table_below and is_of_no_use

    def _is_usable(self, header: CsvRow) -> bool:
        present = set(map(folded, _column_names(header)))
        return any(present.issuperset(map(folded, names)) for names in self._expected.column_sets)


def folded(name: str) -> str:
    """A column's name without what makes no difference to a person: case and outer spaces."""
    return name.strip().casefold()


def _width(row: CsvRow) -> int:
    """The number of cells, without the empty ones that a spreadsheet adds at the end."""
    return max((number for number, cell in enumerate(row.cells, 1) if cell.strip()), default=0)


def _num_filled(row: CsvRow) -> int:
    return sum(1 for cell in row.cells if cell.strip())


def _usual_length(rows: list[CsvRow]) -> int:
    counts = Counter(len(row.cells) for row in rows if row.cells)
    return max(counts, key=lambda length: (counts[length], length), default=1)


def _column_names(header: CsvRow) -> list[str]:
    return _distinct_names(header.cells[: _width(header)] or [""])


def _distinct_names(cells: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(cells, 1):
        name = cell.strip() or f"column_{number}"
        while name in names:
            name = f"{name}_{number}"
        names[name] = None
    return list(names)
