"""Works out each token's penalties and bans, with no Python loop over the context."""

import random
from dataclasses import dataclass, field, replace

import numpy as np

from carpool.generation.merged_parameters import MergedParameters
from carpool.plans.sampling import Penalties, TokenArray, TokenBias

# N-grams are compared by a rolling hash. With these, a false match is a one in 10^18 chance.
_MODULUS = 2**61 - 1
_BASE = random.SystemRandom().randrange(2**32, _MODULUS)
_BANS_IN_CONFIG = ("bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size")


def _no_tokens() -> TokenArray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, slots=True)
class TokenHistory:
    """What the penalties need to know of one row. Beams and drafts can share one."""

    answer: list[int] = field(default_factory=list)
    """Only the first `answer_length` are this row's. Whoever goes on from here first appends."""
    answer_length: int = 0
    ngram_leads: TokenArray = field(default_factory=_no_tokens)
    """For each n-gram so far, the hash of all its tokens but the last."""
    ngram_ends: TokenArray = field(default_factory=_no_tokens)
    next_lead: int = 0
    """The hash of the tokens with which the next n-gram begins."""


class LogitsProcessor:
    """One input's penalties and bans. What follows from the prompt is worked out once, here."""

    def __init__(
        self, merged: MergedParameters, start: list[int], source: list[int], min_new: int
    ) -> None:
        self._merged = merged
        self._defaults = merged.profile.defaults
        self._start_length = len(start)
        self._min_new = min_new
        asked = merged.asked
        self._amounts = (
            merged["repetition_penalty"],
            asked.presence_penalty,
            asked.frequency_penalty,
        )
        self._has_penalties = self._amounts != (1, 0, 0)
        self._prompt_tokens = list(set(start)) if merged["repetition_penalty"] != 1 else []
        self._ngram_size: int = merged["no_repeat_ngram_size"]
        self._oldest_weight = pow(_BASE, max(0, self._ngram_size - 1), _MODULUS)
        self.initial_history = self._index_ngrams(start) if self._ngram_size else TokenHistory()
        self._source_ngram_size: int = self._defaults.get("encoder_no_repeat_ngram_size", 0)
        self._source_ngrams = _ends_by_lead(source or start, self._source_ngram_size)
        self.has_history = self._has_penalties or bool(self._ngram_size)
        has_bans = min_new > 0 or not self._defaults.keys().isdisjoint(_BANS_IN_CONFIG)
        self.is_constant = not (self.has_history or has_bans)
        """Whether it does the same to the scores of every token."""

    def advance(self, history: TokenHistory, tokens: list[int], token: int) -> TokenHistory:
        """Returns the history of a row of `tokens` once `token` has been appended to it."""
        if self._has_penalties:
            answer, length = history.answer, history.answer_length
            if len(answer) == length:
                answer.append(token)
            elif answer[length] != token:
                answer = [*answer[:length], token]
            history = TokenHistory(
                answer, length + 1, history.ngram_leads, history.ngram_ends, history.next_lead
            )
        if self._ngram_size:
            if len(tokens) >= self._ngram_size - 1:
                leads = np.append(history.ngram_leads, history.next_lead)
                ends = np.append(history.ngram_ends, token)
                history = replace(history, ngram_leads=leads, ngram_ends=ends)
            next_lead = self._roll(history.next_lead, tokens, len(tokens), token)
            history = replace(history, next_lead=next_lead)
        return history

    def penalties(self, history: TokenHistory) -> Penalties | None:
        if not self._has_penalties:
            return None
        return Penalties(self._prompt_tokens, history.answer, history.answer_length, *self._amounts)

    def biases(self, tokens: list[int], history: TokenHistory) -> tuple[TokenBias, ...]:
        merged = self._merged
        biases = list(merged.constant_biases)
        if len(tokens) - self._start_length < self._min_new:
            biases.append(merged.ending_ban)
        if self._ngram_size:
            biases.append(merged.ban(history.ngram_ends[history.ngram_leads == history.next_lead]))
        if banned := self._banned_by_config(tokens):
            biases.append(merged.ban(banned))
        return tuple(biases)

    def _banned_by_config(self, tokens: list[int]) -> list[int]:
        defaults = self._defaults
        banned = []
        # If a first token is forced, the answer proper begins after it.
        has_forced_first = self._start_length == 1 and "forced_bos_token_id" in defaults
        if len(tokens) - self._start_length == (1 if has_forced_first else 0):
            banned += defaults.get("begin_suppress_tokens", ())
        for *lead, last in defaults.get("bad_words_ids", ()):
            is_lone_end_token = not lead and last in self._merged.eos_ids
            if tokens[len(tokens) - len(lead) :] == lead and not is_lone_end_token:
                banned.append(last)
        if 0 < self._source_ngram_size <= len(tokens) + 1:
            lead_start = len(tokens) + 1 - self._source_ngram_size
            banned += self._source_ngrams.get(tuple(tokens[lead_start:]), ())
        return banned

    def _index_ngrams(self, tokens: list[int]) -> TokenHistory:
        leads = [0]
        for position, token in enumerate(tokens):
            leads.append(self._roll(leads[-1], tokens, position, token))
        first_end = self._ngram_size - 1
        return TokenHistory(
            ngram_leads=np.array(leads[first_end:-1], np.int64),
            ngram_ends=np.array(tokens[first_end:], np.int64),
            next_lead=leads[-1],
        )

    def _roll(self, lead: int, tokens: list[int], position: int, token: int) -> int:
        """Moves the hash on by `token`, which comes at `position`, and drops its oldest token."""
        lead = lead * _BASE + token
        oldest = position - (self._ngram_size - 1)
        if oldest >= 0:
            lead -= (token if oldest == position else tokens[oldest]) * self._oldest_weight
        return lead % _MODULUS


def _ends_by_lead(tokens: list[int], size: int) -> dict[tuple[int, ...], list[int]]:
    ends: dict[tuple[int, ...], list[int]] = {}
    for end in range(size - 1, len(tokens)) if size else ():
        ends.setdefault(tuple(tokens[end - size + 1 : end]), []).append(tokens[end])
    return ends
