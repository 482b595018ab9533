import json
import re

import jsonschema
import pytest

from support.in_process import answers, ask, shared_service
from support.names import GPT2, SMOL, S
from support.oracle import oracle

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Köln"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
CHOICES = ["yes", 'a "quoted" no', "größer|.*"]


def constrained(kind, value, **parameters):
    return ask(S, grammar={"type": kind, "value": value}, max_new_tokens=60, **parameters)


@pytest.mark.parametrize("name", [SMOL, GPT2, "llama", "bloom"])
def test_constrained_and_free_rows_share_a_batch(tiny, name):
    name = name if "/" in name else tiny(name)
    sampled = {"temperature": 5, "seed": 1, "num_return_sequences": 6}
    as_json, as_text, dates, choices, free = answers(
        shared_service(name),
        constrained("json", SCHEMA, details=True),
        constrained("json", json.dumps(SCHEMA)),
        constrained("regex", r"[0-9]{4}-[0-9]{2}", **sampled),
        constrained("choice", CHOICES, **sampled),
        ask(S, max_new_tokens=8),
    )
    jsonschema.validate(json.loads(as_json["generated_text"]), SCHEMA)
    assert as_text["generated_text"] == as_json["generated_text"]
    assert as_json["details"]["finish_reason"] == "eos_token"
    assert as_json["details"]["peak_batch_size"] == 5
    assert all(re.fullmatch(r"\d{4}-\d{2}", date["generated_text"]) for date in dates)
    assert len({date["generated_text"] for date in dates}) > 1
    assert {choice["generated_text"] for choice in choices} <= set(CHOICES)
    assert free["generated_text"] == oracle(name).text(S, max_new_tokens=8)


@pytest.mark.parametrize(
    "body",
    [
        constrained("regex", "(unclosed"),
        constrained("json", {"type": "nonsense"}),
        constrained("json", "{not json"),
        constrained("json", {"$ref": "#/$defs/missing"}),
        constrained("regex", "a", num_beams=2),
        constrained("regex", "aa", no_repeat_ngram_size=1),
    ],
)
def test_a_grammar_that_cannot_be_met_fails_only_its_request(tiny, body):
    bad, good = answers(shared_service(tiny()), body, ask("a"))
    assert bad["code"] == 400
    assert "grammar" in bad["error"]
    assert good["generated_text"] == oracle(tiny()).text("a")
