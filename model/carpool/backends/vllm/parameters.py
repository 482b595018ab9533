"""Says in vLLM's terms how to sample an input, or refuses what vLLM would do differently."""

import hashlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from carpool.errors import BadRequest, SetupError
from carpool.generation.merged_parameters import MergedParameters
from carpool.generation.profile import ModelProfile
from carpool.generation.sampling_params import SamplingParams
from carpool.plans.sampling import SamplingFilters

# vLLM raises a lower temperature to this.
_LEAST_TEMPERATURE = 0.01
# vLLM 0.32 refuses a higher one. The limit holds on every version, so an upgrade breaks no caller.
_MOST_TEMPERATURE = 2
# vLLM's newer model runner checks these two only on the device's side, and dies past them.
_MOST_BIASES = 1024
_MOST_BANNED_ENDINGS = 128
UNSUPPORTED_DEFAULTS = (
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "forced_bos_token_id",
    "forced_eos_token_id",
)


class Refusal(NamedTuple):
    """Something that an input may ask of Carpool's engine, and not of vLLM."""

    what: str
    instead: str
    applies: Callable[[SamplingParams], object]
    only_with_speculation: bool = False


def _filters(merged: MergedParameters) -> SamplingFilters:
    """A temperature of 0 is vLLM's greedy search, which is also what keeping one token means."""
    filters = merged.filters
    if not filters or filters.top_k == 1 or filters.top_p == 0:
        return SamplingFilters(temperature=0)
    return filters


def _biases(merged: MergedParameters) -> dict[int, float]:
    defaults = merged.profile.defaults
    lone_words = {word[0] for word in defaults.get("bad_words_ids", ())} - merged.eos_ids
    banned = merged.ban([*defaults.get("suppress_tokens", ()), *lone_words]).tokens
    return merged.asked.logit_bias | dict.fromkeys(banned.tolist(), -math.inf)


REFUSALS = (
    Refusal("`num_beams` above 1", "send `num_beams=1`", lambda p: p.merged.num_beams > 1),
    Refusal(
        "`no_repeat_ngram_size`",
        "send 0, and try `repetition_penalty`",
        lambda p: p.merged["no_repeat_ngram_size"],
    ),
    Refusal("`typical_p` below 1", "send 1", lambda p: _filters(p.merged).typical_p < 1),
    Refusal(
        "`min_p` together with `top_p`",
        "send `min_p=0` or `top_p=1`, since vLLM applies them in the other order",
        lambda p: _filters(p.merged).min_p > 0 and _filters(p.merged).top_p < 1,
    ),
    Refusal(
        f"sampling at a `temperature` below {_LEAST_TEMPERATURE}",
        "send 0 for greedy search",
        lambda p: 0 < _filters(p.merged).temperature < _LEAST_TEMPERATURE,
    ),
    Refusal(
        f"sampling at a `temperature` above {_MOST_TEMPERATURE}",
        "send a lower one",
        lambda p: _filters(p.merged).temperature > _MOST_TEMPERATURE,
    ),
    Refusal(
        f"a least length with over {_MOST_BANNED_ENDINGS} end tokens",
        "send fewer `stop_token_ids`",
        lambda p: p.min_new > 0 and len(p.merged.ending_tokens) > _MOST_BANNED_ENDINGS,
    ),
    Refusal(
        f"over {_MOST_BIASES:,} tokens in `logit_bias` and the model's `suppress_tokens`",
        "bias fewer",
        lambda p: len(_biases(p.merged)) > _MOST_BIASES,
    ),
    Refusal(
        "`min_p` or `logit_bias` while `speculative_config` is set",
        "leave them out",
        lambda p: _filters(p.merged).min_p > 0 or _biases(p.merged),
        only_with_speculation=True,
    ),
)


def check_defaults(profile: ModelProfile) -> None:
    """Refuses a generation config that vLLM cannot apply, and that no request can switch off."""
    names = [name for name in UNSUPPORTED_DEFAULTS if profile.defaults.get(name)]
    if any(len(word) > 1 for word in profile.defaults.get("bad_words_ids", ())):
        names.append("bad_words_ids")
    if names:
        raise SetupError(
            f"the model's generation config sets {names[0]}, which the vllm back end cannot "
            "apply; remove it there, or set backend=carpool"
        )


def check(params: SamplingParams, speculates: bool) -> None:
    for refusal in REFUSALS:
        if (speculates or not refusal.only_with_speculation) and refusal.applies(params):
            message = f"the vllm back end cannot honour {refusal.what}; {refusal.instead}"
            raise BadRequest(message.replace("`", ""))


def sampling_arguments(params: SamplingParams) -> dict[str, Any]:
    """The arguments of vLLM's `SamplingParams` that an input's answers share."""
    merged, filters = params.merged, _filters(params.merged)
    asked = merged.asked
    return {
        "max_tokens": params.max_new,
        "min_tokens": max(0, min(params.min_new, params.max_new)),
        "stop_token_ids": list(merged.ending_tokens),
        "temperature": filters.temperature,
        "top_k": filters.top_k,
        "top_p": filters.top_p,
        "min_p": filters.min_p,
        "repetition_penalty": merged["repetition_penalty"],
        "presence_penalty": asked.presence_penalty,
        "frequency_penalty": asked.frequency_penalty,
        "logit_bias": _biases(merged) or None,
        "logprobs": min(asked.top_n_tokens, params.profile.vocab_size) if asked.details else None,
    }


def answer_seed(params: SamplingParams, answer_index: int) -> int | None:
    """A seed slows vLLM's sampler, so a row has one only if its caller can know it."""
    asked = params.merged.asked
    if not params.merged.filters or (asked.seed is None and not asked.details):
        return None
    digest = hashlib.sha256(f"{params.seed} {answer_index}".encode()).digest()
    return int.from_bytes(digest[:7])
