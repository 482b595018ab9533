"""Reads CSV as spreadsheets and people save it. Every value stays text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from carpool.errors import BadRequest, CarpoolError
from carpool.protocol.records import CsvRows, Line, Row

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_TITLE_ROWS = 20

Table = Iterator[tuple[int, dict[str, str], CarpoolError | None]]


def read(lines: Iterator[Line], known: Iterable[str], has_header: bool, longest: int) -> Table:
    sample = list(islice(lines, _SAMPLE_LINES))
    delimiters = _DELIMITERS
    if sample and (stated := re.fullmatch(r'"?sep=(.)"?', sample[0].text)):  # Excel's hint
        delimiters, sample = stated[1], sample[1:]
    names = {*map(plain_name, known)}
    layouts = [_Layout(list(_rows(sample, each, longest)), names, each) for each in delimiters]
    layout = max(layouts, key=lambda layout: layout.score)
    rows = _rows(chain(sample, lines), layout.delimiter, longest)
    header = [""] * layout.width
    if has_header and (found := next(islice(rows, layout.header, None), None)):
        header = found.cells[: max(1, _width(found))]
    elif layout.width == 1:
        header = ["inputs"]
    columns = _distinct(header)
    for row in rows:
        error = row.error
        if _width(row) > len(columns):
            error = error or BadRequest(
                f"the row has {_width(row)} cells and the header {len(columns)}; put a text with "
                f"{layout.delimiter!r} in quotes"
            )
            row.cells[len(columns) - 1 :] = [layout.delimiter.join(row.cells[len(columns) - 1 :])]
        yield (
            row.number,
            dict(zip(columns, chain(row.cells, [""] * len(columns)), strict=False)),
            error,
        )


def plain_name(name: str) -> str:
    return name.strip().casefold()


class _Layout:
    """How the first rows look if they are cut at one delimiter."""

    def __init__(self, rows: list[Row], known: set[str], delimiter: str) -> None:
        self.delimiter = delimiter
        widths = Counter(len(row.cells) for row in rows)
        self.width = max(widths, key=lambda width: (widths[width], width), default=1)
        top = rows[:_TITLE_ROWS]
        named = [n for n, row in enumerate(top) if known & {*map(plain_name, row.cells)}]
        # A title fills one cell of a wider table.
        wide = [n for n, row in enumerate(top) if sum(map(bool, row.cells)) >= min(2, self.width)]
        self.header = (named or wide or [0])[0]
        width = len(rows[self.header].cells) if rows else 0
        self.score = bool(named), width > 1 and width == self.width, width


def _rows(lines: Iterable[Line], delimiter: str, longest: int) -> Iterator[Row]:
    cutter = CsvRows(longest, delimiter)
    rows = (row for line in chain(lines, [None]) for row in cutter.feed(line))
    return (row for row in rows if row.error or _width(row))


def _width(row: Row) -> int:
    """Without the empty cells that a spreadsheet adds at the end."""
    return max((number for number, cell in enumerate(row.cells, 1) if cell.strip()), default=0)


def _distinct(header: list[str]) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        name = cell.strip() or f"column_{number}"
        names.append(f"{name}_{number}" if name in names else name)
    return names
