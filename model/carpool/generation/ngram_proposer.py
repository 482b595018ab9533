"""Proposes that a text will go on as it did the last time that it ended this way."""

from itertools import cycle, islice

_MATCH_LENGTHS = (3, 2)
_MAX_DRAFT_TOKENS = 11
_DECAY = 0.9


class NgramProposer:
    """Prompt lookup for one row, with a running estimate of how often its drafts are right."""

    def __init__(self) -> None:
        self._text = ""  # Each token is one character, so that searching happens in C.
        self._expected: list[int] = []
        self._hits = 1.0
        self._tries = 2.0

    def propose(self, tokens: list[int], cost_per_token: float) -> list[int]:
        """Returns as many tokens as are each likely enough to repay their cost, which may be none.

        The estimate is kept up even then, so drafts come back when the text starts to repeat.
        """
        new_tokens = tokens[len(self._text) :]
        for expected, came in zip(self._expected, new_tokens, strict=False):
            self._hits = _DECAY * self._hits + (expected == came)
            self._tries = _DECAY * self._tries + 1
            if expected != came:
                break
        self._text += "".join(map(chr, new_tokens))
        start = self._after_last_match()
        # A match that is near the end means that the text is in a loop.
        follows = cycle(tokens[start : start + _MAX_DRAFT_TOKENS + 1])
        self._expected = list(islice(follows, _MAX_DRAFT_TOKENS + 1))
        chance = self._hits / self._tries
        worthwhile = sum(chance**n > cost_per_token for n in range(1, _MAX_DRAFT_TOKENS + 1))
        return self._expected[:worthwhile]

    def _after_last_match(self) -> int:
        text = self._text
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, len(text) - 1)) >= 0:
                return found + length
        return len(text)
