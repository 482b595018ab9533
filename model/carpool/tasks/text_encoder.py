"""Turns a text or a pair of texts into one row of tokens, cut as the tokenizer would cut it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from carpool.errors import BadRequest
from carpool.models.tokenizing import excerpt, token_ids


@dataclass(frozen=True)
class TokenizedText:
    """A text and its tokens, without special ones. Several rows can share it."""

    text: str
    ids: list[int]
    """Of a text that is too long for a row: more than a row holds, but perhaps not all."""
    is_whole: bool


@dataclass(frozen=True)
class _Template:
    """The special tokens that a tokenizer puts around its texts, and the token types."""

    ids: list[int]
    types: list[int]
    slots: list[slice]
    """Where the example texts that it was learned from lie in `ids`."""

    @classmethod
    def learn(cls, tokenizer: Any, *examples: str) -> "_Template":
        encoding = tokenizer(*examples, return_token_type_ids=True)
        ids, slots, start = encoding["input_ids"], [], 0
        for example in examples:
            own = token_ids(tokenizer, example)
            start = next(n for n in range(start, len(ids)) if ids[n : n + len(own)] == own)
            slots.append(slice(start, start + len(own)))
            start += len(own)
        return cls(ids, encoding["token_type_ids"], slots)

    @property
    def special_count(self) -> int:
        return len(self.ids) - sum(slot.stop - slot.start for slot in self.slots)

    def fill(self, parts: list[list[int]]) -> tuple[list[int], list[int]]:
        ids, types = list(self.ids), list(self.types)
        for slot, part in zip(reversed(self.slots), reversed(parts), strict=True):
            ids[slot] = part
            types[slot] = [self.types[slot.start]] * len(part)
        return ids, types


class TextEncoder:
    """A thread-safe stand-in for calling a tokenizer with `truncation`.

    It tokenises each text by itself and only as far as a row reaches, then joins the parts.
    """

    def __init__(self, tokenizer: Any, keeps_end: bool = False) -> None:
        self._tokenizer = tokenizer
        self._keeps_end = keeps_end

    def tokenize(self, text: str, limit: int) -> TokenizedText:
        part = excerpt(self._tokenizer, text, limit, self._keeps_end)
        return TokenizedText(text, part.ids, part.is_whole)

    def length(self, texts: list[TokenizedText]) -> int:
        """The tokens in a row of these texts. It is a lower bound unless each is whole."""
        return self._template(texts).special_count + sum(len(text.ids) for text in texts)

    def join(
        self, texts: list[TokenizedText], limit: int, cut_only_first: bool = False
    ) -> tuple[list[int], list[int]]:
        """A row's token ids and token types, cut to `limit`."""
        template = self._template(texts)
        room = limit - template.special_count
        lengths = [len(text.ids) for text in texts]
        if sum(lengths) > room:
            if len(texts) == 1 or cut_only_first:
                lengths[0] = room - sum(lengths[1:])
            else:
                lengths = self._cut_longest_first(texts[0], texts[1], room)
            if room < 1 or (cut_only_first and lengths[0] < 1):
                raise BadRequest(f"the input cannot be cut to {limit} tokens")
        parts = [self._cut(text.ids, length) for text, length in zip(texts, lengths, strict=True)]
        return template.fill(parts)

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[len(ids) - length :] if self._keeps_end else ids[:length]

    def _cut_longest_first(
        self, first: TokenizedText, second: TokenizedText, room: int
    ) -> list[int]:
        half = room // 2
        if len(first.ids) <= half:
            return [len(first.ids), room - len(first.ids)]
        if len(second.ids) <= half:
            return [room - len(second.ids), len(second.ids)]
        if room % 2 and self._is_longer(first, second):
            return [half + 1, half]
        return [half, room - half]

    def _is_longer(self, first: TokenizedText, second: TokenizedText) -> bool:
        """Whether the first text has more tokens. It reads about as far as the shorter one goes."""
        if first.text == second.text:
            return False
        if first.is_whole and second.is_whole:
            return len(first.ids) > len(second.ids)
        if first.is_whole:
            other = self.tokenize(second.text, len(first.ids))
            return other.is_whole and len(first.ids) > len(other.ids)
        if second.is_whole:
            other = self.tokenize(first.text, len(second.ids))
            return not other.is_whole or len(other.ids) > len(second.ids)
        if len(first.text) < len(second.text):
            return self._is_longer(self.tokenize(first.text, len(first.text)), second)
        return self._is_longer(first, self.tokenize(second.text, len(second.text)))

    def _template(self, texts: list[TokenizedText]) -> _Template:
        return self._single_template if len(texts) == 1 else self._pair_template

    @cached_property
    def _single_template(self) -> _Template:
        return _Template.learn(self._tokenizer, "a")

    @cached_property
    def _pair_template(self) -> _Template:
        return _Template.learn(self._tokenizer, "a", "b")
