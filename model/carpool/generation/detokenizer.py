"""Turns tokens into text as they come, so that a stream's pieces add up to the plain reply."""

from collections.abc import Callable

# Tokenizers drop a text's leading space, so a token is decoded behind a few earlier ones.
_CONTEXT_TOKENS = 6
# A run of bytes that are no character is passed on at this length, so the window stays short.
_MAX_UNREAD_TOKENS = 16
# A character has at most four bytes, so three more tokens show whether it will ever be whole.
_UNDECIDED_TOKENS = 3


class Detokenizer:
    """An incremental decoder for one answer. A shallow copy goes on independently."""

    def __init__(self, decode: Callable[[list[int]], str], context: list[int]) -> None:
        self._decode = decode
        self._read = context[-_CONTEXT_TOKENS:]
        self._read_text: str | None = None
        self._unread: list[int] = []

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which is none if it ends in a character."""
        unread = [*self._unread, token]
        text = self._text_of(unread)
        if text and not text.endswith("\ufffd"):
            self._mark_read(unread, [])
            return text
        if not self._decode([token, token]):  # It is a special token, which has no text anywhere.
            return ""
        self._unread = unread
        if len(unread) >= _MAX_UNREAD_TOKENS:
            for cut in range(len(unread) - _UNDECIDED_TOKENS, 0, -1):
                if text.startswith(settled := self._text_of(unread[:cut])):
                    self._mark_read(unread[:cut], unread[cut:])
                    return settled
        return ""

    def rest(self) -> str:
        return self._text_of(self._unread) if self._unread else ""

    def _text_of(self, tokens: list[int]) -> str:
        if self._read_text is None:
            self._read_text = self._decode(self._read)
        return self._decode(self._read + tokens)[len(self._read_text) :]

    def _mark_read(self, read: list[int], unread: list[int]) -> None:
        self._read, self._read_text, self._unread = read, None, unread
