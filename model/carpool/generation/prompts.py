"""Turns a prompt into token ids, and cuts it when asked to."""

from carpool.errors import BadRequest, quote
from carpool.generation.chat_template import render_chat
from carpool.generation.profile import ModelProfile
from carpool.jobs.chat import Chat

# No real text comes near this, so a huge prompt can be dealt with before it is tokenised.
_MAX_CHARS_PER_TOKEN = 64


def encode(prompt: object, profile: ModelProfile, may_truncate: bool) -> list[int]:
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        check_ids("the prompt", prompt, profile)
        ids = list(prompt)
    elif isinstance(prompt, Chat):  # The template writes its own special tokens.
        ids = _tokenize(render_chat(prompt, profile.tokenizer), profile, may_truncate, False)
    elif isinstance(prompt, str):
        ids = _tokenize(profile.prefix + prompt, profile, may_truncate, True) if prompt else []
    else:
        raise BadRequest(f"a prompt must be a string or a list of token ids, not {quote(prompt)}")
    if not ids:
        raise BadRequest("the prompt is empty")
    return ids


def check_ids(name: str, ids: list[int], profile: ModelProfile) -> None:
    for token in ids:
        if not 0 <= token < profile.vocab_size:
            raise BadRequest(
                f"{name} has token id {quote(token)}; ids run from 0 to {profile.vocab_size - 1}"
            )


def truncate(ids: list[int], length: int, profile: ModelProfile) -> list[int]:
    """A decoder continues the end of its prompt; an encoder's instructions are at the start."""
    if len(ids) <= length:
        return ids
    if profile.is_encoder_decoder:
        closing = ids[-1:] if ids[-1] == profile.tokenizer.eos_token_id and length > 1 else []
        return ids[: length - len(closing)] + closing
    opening = ids[:1] if ids[0] == profile.tokenizer.bos_token_id and length > 1 else []
    return opening + ids[len(opening) - length :]


def _tokenize(text: str, profile: ModelProfile, may_truncate: bool, add_special: bool) -> list[int]:
    most = profile.max_length * _MAX_CHARS_PER_TOKEN
    if len(text) > most:
        if not may_truncate:
            raise BadRequest(
                f"the prompt has {len(text)} characters, far over the limit of "
                f"{profile.max_length} tokens; shorten it or set truncate"
            )
        text = text[:most] if profile.is_encoder_decoder else text[-most:]
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRequest(f"the prompt has half a surrogate pair at {error.start}") from None
    ids: list[int] = profile.tokenizer.encode(text, add_special_tokens=add_special, verbose=False)
    return ids
