"""Keeps an answer inside a JSON schema, a regular expression or a choice, with llguidance."""

import json
import threading
from functools import lru_cache
from typing import Any

from carpool.errors import BadRequest
from carpool.generation.profile import ModelProfile
from carpool.jobs.grammar import Grammar

# With free whitespace, small models can fill their whole allowance with it.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_REMEMBERED_GRAMMARS = 16

NO_NEXT_TOKEN = "the grammar and the parameters allow no next token"


class GrammarState:
    """A place in a grammar, and the tokens that may come next."""

    def __init__(self, matcher: Any, source: str, is_shared: bool = False) -> None:
        self._matcher = matcher
        self.source = source
        """The grammar in llguidance's own form."""
        self._is_shared = is_shared
        self.allowed: bytes = matcher.compute_bitmask()
        if matcher.is_error():
            reason = matcher.get_error().partition("<state>")[0]
            raise BadRequest(f"the grammar cannot be followed: {reason[:300]}")

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def allows(self, token: int) -> bool:
        return bool(self.allowed[token // 8] >> token % 8 & 1)

    def advance(self, token: int) -> "GrammarState":
        """Returns the next state. Only a grammar's start, which answers share, stays usable."""
        matcher = self._matcher.deep_copy() if self._is_shared else self._matcher
        matcher.consume_token(token)
        return GrammarState(matcher, self.source)


class GrammarCompiler:
    """Compiles grammars for one model, and remembers the recent ones. Any thread may call it."""

    def __init__(self, profile: ModelProfile) -> None:
        self._profile = profile
        self._vocabulary: Any = None
        self._vocabulary_lock = threading.Lock()
        self._compile_remembering = lru_cache(_REMEMBERED_GRAMMARS)(self._start_or_problem)

    def compile(self, grammar: Grammar) -> GrammarState:
        if isinstance(start := self._compile_remembering(grammar), str):
            raise BadRequest(start)
        return start

    def _start_or_problem(self, grammar: Grammar) -> GrammarState | str:
        """A problem is returned and not raised, so that it is remembered too."""
        from llguidance import LLMatcher

        try:
            source = _source(grammar)
            matcher = LLMatcher(self._load_vocabulary(), source, log_level=0)
            return GrammarState(matcher, source, is_shared=True)
        except BadRequest as error:
            return str(error)
        except ValueError as error:
            return f"the grammar cannot be read: {str(error)[:300]}"

    def _load_vocabulary(self) -> Any:
        """It is built on first use, as that takes up to a second and most servers never need it."""
        from llguidance.hf import from_tokenizer

        profile = self._profile
        with self._vocabulary_lock:
            try:
                self._vocabulary = self._vocabulary or from_tokenizer(
                    profile.tokenizer,
                    n_vocab=max(profile.vocab_size, len(profile.tokenizer)),
                    # The LMI image's llguidance takes only one end token.
                    eos_token=next(iter(profile.default_ids("eos_token_id")), None),
                )
            except ValueError as error:
                raise BadRequest(f"this model's tokenizer cannot take a grammar: {error}") from None
        return self._vocabulary


def _source(grammar: Grammar) -> str:
    from llguidance import LLMatcher

    if grammar.kind == "json":
        return LLMatcher.grammar_from_json_schema(grammar.source, defaults=_JSON_LAYOUT)
    if grammar.kind == "regex":
        return LLMatcher.grammar_from_regex(grammar.source)
    # The choices are one terminal. As rules, thousands of them would pass the parser's limits.
    literals = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(grammar.source))
    return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(literals))
