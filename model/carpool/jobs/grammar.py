"""A constraint on the output, in TGI's `{"type", "value"}` form."""

import json
from dataclasses import dataclass
from typing import Literal

MAX_GRAMMAR_CHARS = 100_000


@dataclass(frozen=True)
class Grammar:
    """A grammar as the caller wrote it, not yet compiled."""

    kind: Literal["json", "regex", "choice"]
    source: str
    """A JSON schema, a regular expression, or the choices as a JSON list."""


def parse_grammar(given: object) -> Grammar:
    """Raises `ValueError`, for pydantic to report under the field's name."""
    match given:
        case {"type": "json_schema", "value": {"schema": dict() as schema}}:
            grammar = Grammar("json", json.dumps(schema))
        case {"type": "json" | "json_schema", "value": dict() as schema}:
            grammar = Grammar("json", json.dumps(schema))
        case {"type": "json" | "json_schema", "value": str() as schema_text}:
            grammar = Grammar("json", schema_text)
        case {"type": "regex", "value": str() as pattern}:
            grammar = Grammar("regex", pattern)
        case {"type": "choice", "value": [_, *_] as choices} if all(
            isinstance(choice, str) for choice in choices
        ):
            grammar = Grammar("choice", json.dumps(choices))
        case _:
            raise ValueError(
                'must have a "type" and a "value": "json" with a schema, "regex" with a '
                'pattern, or "choice" with a list of strings'
            )
    if len(grammar.source) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"has {len(grammar.source)} characters; the limit is {MAX_GRAMMAR_CHARS}")
    return grammar
