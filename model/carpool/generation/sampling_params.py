"""An input's parameters merged with the model's defaults, and what they mean for each token."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from carpool.errors import BadRequest
from carpool.generation.lengths import Fit
from carpool.generation.profile import ModelProfile
from carpool.generation.prompts import check_ids
from carpool.jobs.parameters import Parameters
from carpool.plans.sampling import SamplingFilters, SamplingMetadata

# transformers' own defaults, for what neither the request nor the model says.
_FALLBACKS: dict[str, Any] = {
    "do_sample": False,
    "early_stopping": False,
    "length_penalty": 1.0,
    "min_p": 0.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
}
# Below this, dividing by the temperature can overflow, and the draw is greedy in all but name.
_LEAST_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class MergedParameters:
    """Reads a parameter from the request, else the model's generation config, else transformers."""

    asked: Parameters
    profile: ModelProfile
    is_chat: bool = False

    def __getitem__(self, name: str) -> Any:
        stated = self.asked.stated_top_k if name == "top_k" else getattr(self.asked, name)
        return self.profile.defaults.get(name, _FALLBACKS[name]) if stated is None else stated

    @property
    def beams(self) -> int:
        if self.asked.grammar and (self.asked.num_beams or 1) > 1:
            raise BadRequest("a grammar cannot be combined with num_beams above 1")
        return 1 if self.asked.grammar else int(self["num_beams"])

    @property
    def end_ids(self) -> frozenset[int]:
        if self.asked.eos_token_id is not None:
            return frozenset(self.asked.eos_token_id)
        configured = frozenset(self.profile.default_ids("eos_token_id"))
        return configured | self.profile.chat_end_ids if self.is_chat else configured

    @property
    def wants_sampling(self) -> bool:
        asked = self.asked
        implied = (asked.temperature, asked.top_p, asked.top_k) != (None, None, None)
        return bool(self["do_sample"] or (implied and asked.do_sample is None))


class SamplingParams:
    def __init__(self, options: MergedParameters, fit: Fit, seed: int) -> None:
        self.asked = asked = options.asked
        self.profile = profile = options.profile
        self.options = options
        self.seed = seed
        self.max_new = fit.max_new
        self._min_new = fit.min_new
        self.source = fit.prompt if profile.is_encoder_decoder else []
        self.start = _decoder_start(profile) if profile.is_encoder_decoder else fit.prompt
        self.returns = asked.num_return_sequences or 1
        _check(options, self.returns)

        self.end_ids = options.end_ids
        self.eos_ids = frozenset() if asked.ignore_eos else self.end_ids
        self.stop_ids = frozenset(asked.stop_token_ids)
        self.sampling = self._sampling()
        self._repetition_penalty: float = options["repetition_penalty"]
        self._ngram_size: int = options["no_repeat_ngram_size"]

    def draw(
        self, tokens: list[int], stream: int, allowed: bytes | None = None
    ) -> SamplingMetadata:
        """How to choose the token after `tokens`. Each stream has its own random numbers."""
        draw = SamplingMetadata(
            self.sampling,
            bias=self._bias(tokens),
            allowed=allowed,
            forced=() if allowed else self._forced(tokens),
            with_logprob=bool(self.asked.details),
            alternatives=min(self.asked.top_n_tokens, self.profile.vocab_size),
        )
        if self.sampling:
            # It depends on nothing but the input, so neither neighbours nor preemption move it.
            name = f"{self.seed} {stream} {len(tokens) - len(self.start)}".encode()
            draw.noise_key = int.from_bytes(hashlib.sha256(name).digest()[:8], signed=True)
        if self._repetition_penalty != 1:
            draw.repetition_penalty, draw.repeated = self._repetition_penalty, tuple(set(tokens))
        return draw

    def _sampling(self) -> SamplingFilters | None:
        options = self.options
        if not options.wants_sampling or options["temperature"] < _LEAST_TEMPERATURE:
            return None
        return SamplingFilters(
            options["temperature"],
            options["top_k"] if 0 < options["top_k"] < self.profile.vocab_size else 0,
            options["top_p"],
            options["min_p"],
            options["typical_p"],
            # A beam must be able to go on even if it draws every end token.
            min_kept=max(2, len(self.eos_ids) + 1) if options.beams > 1 else 1,
        )

    def _bias(self, tokens: list[int]) -> dict[int, float]:
        asked = self.asked
        bias = dict(asked.logit_bias)
        if asked.presence_penalty or asked.frequency_penalty:
            for token, count in Counter(tokens[len(self.start) :]).items():
                penalty = asked.presence_penalty + asked.frequency_penalty * count
                bias[token] = bias.get(token, 0) - penalty
        return bias | dict.fromkeys(self._banned(tokens), -math.inf)

    def _banned(self, tokens: list[int]) -> list[int]:
        defaults = self.profile.defaults
        generated = len(tokens) - len(self.start)
        banned = list(defaults.get("suppress_tokens", ()))
        if generated < self._min_new:
            banned += self.eos_ids | self.stop_ids
        if generated == (len(self.start) == 1 and "forced_bos_token_id" in defaults):
            banned += defaults.get("begin_suppress_tokens", ())
        for *lead, last in defaults.get("bad_words_ids", ()):
            if tokens[len(tokens) - len(lead) :] == lead and (lead or last not in self.eos_ids):
                banned.append(last)
        if self._ngram_size:
            banned += _completions(tokens, tokens, self._ngram_size)
        if size := defaults.get("encoder_no_repeat_ngram_size"):
            banned += _completions(self.source or self.start, tokens, size)
        return [token for token in banned if token < self.profile.vocab_size]

    def _forced(self, tokens: list[int]) -> tuple[int, ...]:
        defaults = self.profile.defaults
        if "forced_eos_token_id" in defaults and len(tokens) == len(self.start) + self.max_new - 1:
            return tuple(self.profile.default_ids("forced_eos_token_id"))
        return tuple(self.profile.default_ids("forced_bos_token_id")) if len(tokens) == 1 else ()


def _completions(text: list[int], tokens: list[int], size: int) -> list[int]:
    """The tokens that would make the end of `tokens` repeat an n-gram of `text`."""
    if size == 1:
        return text
    if len(tokens) < size - 1:
        return []
    lead = tokens[1 - size :]
    return [
        text[end]
        for end in range(size - 1, len(text))
        if text[end - 1] == lead[-1] and text[end - size + 1 : end] == lead
    ]


def _decoder_start(profile: ModelProfile) -> list[int]:
    return profile.default_ids("decoder_start_token_id") or profile.default_ids("bos_token_id")


def _check(options: MergedParameters, returns: int) -> None:
    asked, profile = options.asked, options.profile
    check_ids("eos_token_id", asked.eos_token_id or [], profile)
    check_ids("stop_token_ids", asked.stop_token_ids, profile)
    check_ids("pad_token_id", [asked.pad_token_id or 0], profile)
    check_ids("logit_bias", list(asked.logit_bias), profile)
    if 1 < options.beams < returns:
        raise BadRequest(f"num_return_sequences ({returns}) is above num_beams ({options.beams})")
    if returns > 1 and options.beams == 1 and not options.wants_sampling:
        raise BadRequest("num_return_sequences above 1 needs do_sample or num_beams")
