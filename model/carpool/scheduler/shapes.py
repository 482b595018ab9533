"""The batch sizes and lengths that a compiled model accepts, and the cheapest way to use them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from carpool.errors import SetupError, quote

ANY_LENGTH = 0
_NUMBERS = r"[1-9]\d{0,8}(?:,[1-9]\d{0,8})*"
_SMOOTHING = 0.2


class Shape(NamedTuple):
    """A batch size and a length that a program was compiled for."""

    rows: int
    length: int = ANY_LENGTH

    def __str__(self) -> str:
        return f"{self.rows}x{self.length}" if self.length else str(self.rows)

    def holds(self, rows: int, length: int) -> bool:
        return rows <= self.rows and (length <= self.length or self.length == ANY_LENGTH)


def parse_shapes(text: str) -> list[Shape]:
    match = re.fullmatch(rf"({_NUMBERS})(?:x({_NUMBERS}))?", text.replace(" ", "").lower())
    if not match:
        raise SetupError(
            f"shapes should be batch sizes x lengths, as in 1,4,8x32,128, not {quote(text)}"
        )
    sizes, lengths = (part.split(",") if part else [ANY_LENGTH] for part in match.groups())
    return sorted({Shape(int(rows), int(length)) for rows in sizes for length in lengths})


class ShapeCosts:
    """The measured seconds of each shape."""

    def __init__(self, seconds: dict[Shape, float]) -> None:
        self.seconds = seconds

    def observe(self, shape: Shape, seconds: float) -> None:
        self.seconds[shape] += _SMOOTHING * (seconds - self.seconds[shape])

    def cheapest(self, rows: int, length: int) -> Shape:
        return min(self._holding(rows, length), key=self.seconds.__getitem__)

    def bucket(self, length: int) -> int:
        """The shortest compiled length that holds this one."""
        return min(shape.length for shape in self._holding(1, length))

    def cover(self, rows: int, length: int, most_rows: int, most_seconds: float) -> list[Shape]:
        """The shapes that run this many rows in the least time, largest first."""
        usable = list(self._holding(1, length))
        quick = [shape for shape in usable if self.seconds[shape] <= most_seconds]
        usable = quick or [min(usable, key=self.seconds.__getitem__)]
        best: list[tuple[float, list[Shape]]] = [(0.0, [])]
        for count in range(1, rows + 1):
            options = []
            for shape in usable:
                seconds, shapes = best[max(0, count - min(shape.rows, most_rows))]
                options.append((seconds + self.seconds[shape], shape, shapes))
            seconds, shape, shapes = min(options, key=lambda option: option[0])
            best.append((seconds, [shape, *shapes]))
        return sorted(best[rows][1], reverse=True)

    def _holding(self, rows: int, length: int) -> Iterable[Shape]:
        return (shape for shape in self.seconds if shape.holds(rows, length))
