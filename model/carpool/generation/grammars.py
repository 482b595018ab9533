"""Keeps an answer inside a JSON schema, a regular expression or a choice, with llguidance."""

import json
from typing import Any

from carpool.errors import BadRequest
from carpool.generation.profile import ModelProfile
from carpool.jobs.grammar import Grammar

# With free whitespace, small models can fill their whole allowance with it.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self.allowed = self._mask()

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = self._mask()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def _mask(self) -> bytes:
        mask: bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("<state>")[0]
            raise BadRequest(f"the grammar cannot be followed: {reason[:300]}")
        return mask


class ConstraintCompiler:
    def __init__(self, profile: ModelProfile) -> None:
        self._profile = profile
        self._vocabulary: Any = None

    def compile(self, grammar: Grammar) -> Constraint:
        from llguidance import LLMatcher

        try:
            if grammar.kind == "json":
                source = LLMatcher.grammar_from_json_schema(grammar.source, defaults=_JSON_LAYOUT)
            elif grammar.kind == "regex":
                source = LLMatcher.grammar_from_regex(grammar.source)
            else:
                literals = (json.dumps(c, ensure_ascii=False) for c in json.loads(grammar.source))
                source = LLMatcher.grammar_from_lark("start: " + " | ".join(literals))
        except ValueError as error:
            raise BadRequest(f"the grammar cannot be read: {str(error)[:300]}") from None
        return Constraint(LLMatcher(self._load_vocabulary(), source, log_level=0))

    def _load_vocabulary(self) -> Any:
        """Built on first use: it takes up to a second, and most servers never need it."""
        from llguidance.hf import from_tokenizer

        if self._vocabulary is None:
            profile = self._profile
            try:
                self._vocabulary = from_tokenizer(
                    profile.tokenizer,
                    n_vocab=max(profile.vocab_size, len(profile.tokenizer)),
                    # The LMI image's llguidance takes only one.
                    eos_token=next(iter(profile.default_ids("eos_token_id")), None),
                )
            except ValueError as error:
                raise BadRequest(f"this model's tokenizer cannot take a grammar: {error}") from None
        return self._vocabulary
