"""Guesses that a text will go on as it did the last time that it ended this way."""

from dataclasses import dataclass, field
from itertools import cycle, islice

_MATCH_LENGTHS = (3, 2)
_LONGEST_GUESS = 11
_MEMORY = 0.9


@dataclass
class NgramProposer:
    """One row's n-grams, and how often they have told its next token."""

    _follows: dict[tuple[int, ...], int] = field(default_factory=dict)
    _indexed: int = 0
    _expected: list[int] = field(default_factory=list)
    _hits: float = 1.0
    _tries: float = 2.0

    def guess(self, tokens: list[int], cost_per_token: float) -> list[int]:
        """As many tokens as are each likely enough to repay their cost, which may be none.

        The record is kept even then, so guessing starts again when the text starts to repeat.
        """
        for expected, came in zip(self._expected, tokens[self._indexed :], strict=False):
            self._hits = _MEMORY * self._hits + (expected == came)
            self._tries = _MEMORY * self._tries + 1
            if expected != came:
                break
        for end in range(self._indexed, len(tokens)):
            for length in _MATCH_LENGTHS:
                self._follows[tuple(tokens[max(0, end - length) : end])] = end
        self._indexed = len(tokens)
        starts = (self._follows.get(tuple(tokens[-length:])) for length in _MATCH_LENGTHS)
        start = next((start for start in starts if start), len(tokens))
        follows = tokens[start : start + _LONGEST_GUESS + 1]
        self._expected = list(islice(cycle(follows), _LONGEST_GUESS + 1))  # If short, it is a loop.
        chance = self._hits / self._tries
        worthwhile = sum(chance**n > cost_per_token for n in range(1, _LONGEST_GUESS + 1))
        return self._expected[:worthwhile]
