"""Writes one answer token by token, and knows when it has ended."""

from carpool.generation.detokenizer import Detokenizer, StopStrings
from carpool.generation.sampling_params import SamplingParams
from carpool.jobs.job import NO_TOKEN, Alternative, Answer, FinishReason, Token
from carpool.plans.sampling import SampledToken


class OutputProcessor:
    def __init__(self, answer: Answer, rules: SamplingParams) -> None:
        self._answer = answer
        self._rules = rules
        self._profile = rules.profile
        self._text = Detokenizer(rules.profile.decode, rules.start)
        self._stops = StopStrings(rules.asked.stop)

    def add(self, pick: SampledToken, completes_grammar: bool = False) -> None:
        rules = self._rules
        reason: FinishReason | None = None
        if pick.token in rules.eos_ids or completes_grammar:
            reason = "eos_token"
        elif pick.token in rules.stop_ids:
            reason = "stop_sequence"
        elif len(self._answer.tokens) + 1 == rules.max_new:
            reason = "length"
        text = "" if pick.token in rules.stop_ids else self._stops.add(self._text.add(pick.token))
        if reason:
            text += self._rest()
        self._answer.tokens.append(self._token(pick, text))
        self._answer.finish_reason = "stop_sequence" if self._stops.found else reason

    def cut_short(self) -> None:
        if not self._answer.finish_reason:
            self._answer.tokens.append(Token(NO_TOKEN, self._rest(), special=True))
            self._answer.finish_reason = "deadline"

    def _rest(self) -> str:
        return self._stops.add(self._text.rest()) + self._stops.rest()

    def _token(self, pick: SampledToken, text: str) -> Token:
        special = pick.token in self._profile.special_ids
        if pick.logprob is None:
            return Token(pick.token, text, special)
        alternatives = tuple(
            Alternative(token, self._spell(token), logprob) for token, logprob in pick.alternatives
        )
        return Token(pick.token, text, special, pick.logprob, self._spell(pick.token), alternatives)

    def _spell(self, token: int) -> str:
        """Decoded behind another token, so that it keeps its leading space."""
        lead = self._profile.decode([0], keep_special=True)
        return self._profile.decode([0, token], keep_special=True).removeprefix(lead)
