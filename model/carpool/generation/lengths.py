"""Fits a prompt and its answer into the model's context."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from carpool.errors import BadRequest
from carpool.generation.profile import ModelProfile
from carpool.generation.prompts import truncate

if TYPE_CHECKING:
    from carpool.jobs.parameters import Parameters


@dataclass(frozen=True)
class LengthLimit:
    """The most tokens in a prompt plus its answer, and the setting that says so."""

    tokens: int
    name: str

    def __str__(self) -> str:
        return f"the limit of {self.tokens} tokens ({self.name})"


@dataclass(frozen=True)
class FittedLengths:
    """A prompt that fits, and the bounds of its answer's length."""

    prompt: list[int]
    max_new: int
    min_new: int


def fit(
    prompt: list[int],
    asked: "Parameters",
    default_new: int,
    limit: LengthLimit,
    may_truncate: bool,
    profile: ModelProfile,
) -> FittedLengths:
    _check_order(asked)
    if not isinstance(asked.truncate, bool) and asked.truncate:
        prompt = truncate(prompt, asked.truncate, profile)
    wanted = asked.max_new_tokens or max(default_new, asked.min_new_tokens or 0)
    if profile.is_encoder_decoder:
        longest_prompt = limit.tokens
    elif asked.max_new_tokens:
        longest_prompt = limit.tokens - wanted
    elif may_truncate and len(prompt) >= limit.tokens:
        longest_prompt = max(limit.tokens - wanted, limit.tokens // 2)
    else:
        longest_prompt = limit.tokens - 1
    if may_truncate and longest_prompt > 0:
        prompt = truncate(prompt, longest_prompt, profile)
    if len(prompt) > longest_prompt:
        raise BadRequest(_too_long(len(prompt), asked, limit, profile))

    # max_length and min_length count what the decoder has: the prompt, or one start token.
    given = 1 if profile.is_encoder_decoder else len(prompt)
    room = limit.tokens - given
    if asked.max_new_tokens:
        if wanted > room:
            raise BadRequest(f"max_new_tokens is {wanted}, which passes {limit}")
    elif asked.max_length:
        if asked.max_length <= given:
            raise BadRequest(
                f"max_length is {asked.max_length}, but it counts the prompt, which has {given} "
                "tokens; raise it or use max_new_tokens"
            )
        if asked.max_length > limit.tokens and not may_truncate:
            raise BadRequest(f"max_length is {asked.max_length}, which passes {limit}")
        wanted = asked.max_length - given
    else:
        wanted = max(wanted, (asked.min_length or 0) - given)
    return FittedLengths(prompt, min(wanted, room), _min_new(asked, given, profile))


def _min_new(asked: "Parameters", given: int, profile: ModelProfile) -> int:
    if asked.min_new_tokens is not None:
        return asked.min_new_tokens
    if asked.min_length is not None:
        return asked.min_length - given
    return int(
        profile.defaults.get("min_new_tokens", profile.defaults.get("min_length", 0) - given)
    )


def _check_order(asked: "Parameters") -> None:
    for unit in ("new_tokens", "length"):
        least, most = getattr(asked, f"min_{unit}"), getattr(asked, f"max_{unit}")
        if least and most and least > most:
            raise BadRequest(f"min_{unit} ({least}) is above max_{unit} ({most})")


def _too_long(length: int, asked: "Parameters", limit: LengthLimit, profile: ModelProfile) -> str:
    if asked.max_new_tokens and length < limit.tokens and not profile.is_encoder_decoder:
        return (
            f"the prompt's {length} tokens plus max_new_tokens ({asked.max_new_tokens}) pass "
            f"{limit}; ask for at most {limit.tokens - length}"
        )
    return f"the prompt has {length} tokens, too many for {limit}; shorten it or set truncate"
