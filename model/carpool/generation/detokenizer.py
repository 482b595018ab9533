"""Turns tokens into text as they come, so that a stream's pieces are the plain reply."""

from collections.abc import Callable, Sequence

# Tokenizers drop a text's leading space, so a token is decoded behind a few earlier ones.
_CONTEXT_TOKENS = 6


class Detokenizer:
    def __init__(self, decode: Callable[[list[int]], str], context: list[int]) -> None:
        self._decode = decode
        self._window = context[-_CONTEXT_TOKENS:]
        self._read = len(self._window)
        self._read_text = decode(self._window)

    def add(self, token: int) -> str:
        """The text that this token completes, which is none if it ends inside a character."""
        self._window.append(token)
        text = self._unread()
        if not text or text.endswith("\ufffd"):
            return ""
        self._window = self._window[self._read :]
        self._read = len(self._window)
        self._read_text = self._decode(self._window)
        return text

    def rest(self) -> str:
        return self._unread() if self._read < len(self._window) else ""

    def _unread(self) -> str:
        return self._decode(self._window)[len(self._read_text) :]


class StopStrings:
    """Passes text on, holding back any end of it that may grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, text: str) -> str:
        if self.found:
            return ""
        text = self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.found, self._held = True, ""
            return text[: min(starts)]
        safe = next(
            start
            for start in range(len(text) + 1)
            if start == len(text) or any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self._held = text[safe:]
        return text[:safe]

    def rest(self) -> str:
        return self._held
