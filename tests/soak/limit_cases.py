"""Requests at the documented limits, and the tiny models that take them."""

import itertools
import json
import random
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    ConvNextImageProcessor,
)

from carpool.protocol.wire import CSV, JSON, JSON_LINES
from support import tiny_models
from support.in_process import ask
from support.samples import b64, file_of

CONTEXT = 8192
VOCAB = 1280  # It must hold the 1,024 ids that a request may name.
MAX_ROWS = 4000  # This leaves room for the bystander, which a full queue would rightly refuse.
HUGE = 60_000_000
KV_CACHE_MB = 64
BEAM_LENGTH = 1300  # The KV memory holds little more than this for each of 128 beams.
# The deadline bounds the search's time. It does not bound what happens between two passes.
BOUNDED = {"max_new_tokens": 32, "ignore_eos": True, "deadline_ms": 2000}


@dataclass(frozen=True)
class Case:
    """One request. `may_refuse` says that a 4xx is a right answer to it."""

    body: bytes
    content_type: str = JSON
    may_refuse: bool = False


@dataclass(frozen=True)
class Suite:
    """A model, the request that its bystander repeats, and a maker for each case by name."""

    save_model: object
    bystander: dict
    cases: dict


def suites(seed):
    """The generation suite comes last, because its pairs take all the time that is left."""
    long_stream = ask("Hi", stream=True, max_new_tokens=CONTEXT // 2, ignore_eos=True)
    return [
        Suite(_save_text_classifier, ask("Hi"), TEXT_CASES),
        Suite(_save_image_classifier, ask(b64(_blank_png(32))), IMAGE_CASES),
        Suite(_save_generator, long_stream, GENERATION_CASES | _combinations(seed)),
    ]


def _save_generator(folder):
    tiny_models.save("llama", folder, max_position_embeddings=CONTEXT, vocab_size=VOCAB)
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens([f"W{number:04}" for number in range(VOCAB - len(tokenizer))])
    tokenizer.model_max_length = CONTEXT
    tokenizer.save_pretrained(folder)


def _save_text_classifier(folder):
    config = AutoConfig.for_model(
        "bert",
        vocab_size=tiny_models.VOCAB,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny_models.tokenizer().save_pretrained(folder)


def _save_image_classifier(folder):
    config = AutoConfig.for_model("resnet", embedding_size=8, hidden_sizes=[8], depths=[1])
    torch.manual_seed(0)
    AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(folder)


def _json(body, may_refuse=False):
    return Case(json.dumps(body, ensure_ascii=False).encode(), may_refuse=may_refuse)


def _json_lines(records):
    return Case("\n".join(map(json.dumps, records)).encode(), JSON_LINES)


def _text(length, salt=0):
    """Words that begin with the salt, so that the prefix cache does not spare their work."""
    return (f"{salt} " + "some words " * (length // 11 + 1))[:length]


def _blank_png(side):
    return file_of(Image.new("RGB", (side, side)))


def _object_schema(num_properties):
    properties = {f"field{number}": {"type": "integer"} for number in range(num_properties)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _chat(messages, **options):
    return _json({"messages": messages, **BOUNDED, **options})


def _user(content):
    return {"role": "user", "content": content}


def _tools():
    functions = [{"name": f"tool{n}", "parameters": _object_schema(8)} for n in range(128)]
    return [{"type": "function", "function": function} for function in functions]


def _nested(depth):
    return json.loads("[" * depth + "]" * depth)


def _many_prompts_with_own_grammars():
    grammars = [{"type": "regex", "value": f"{n}[a-z]{{200}}"} for n in range(MAX_ROWS)]
    parameters = [BOUNDED | {"grammar": grammar} for grammar in grammars]
    return _json({"inputs": ["Hi"] * MAX_ROWS, "parameters": parameters})


TEXT_CASES = {
    "classify_megabyte_texts": lambda: _json(
        ask([_text(1_000_000, n) for n in range(60)], truncate=True)
    ),
    "classify_many_texts": lambda: _json(ask([_text(250, n) for n in range(MAX_ROWS)])),
    "classify_data_set": lambda: _json_lines(_text(20, n) for n in range(10_000)),
}

IMAGE_CASES = {
    "largest_images": lambda: _json(ask([b64(_blank_png(8000))] * 8)),
    "many_images": lambda: _json(ask([b64(_blank_png(64))] * 2000)),
}

GENERATION_CASES = {
    "huge_text": lambda: _json(ask(_text(HUGE), truncate=True, **BOUNDED)),
    "huge_plain_text": lambda: Case(_text(HUGE).encode(), "text/plain", may_refuse=True),
    "huge_texts": lambda: _json(
        ask([_text(500_000, n) for n in range(120)], truncate=100, **BOUNDED)
    ),
    "huge_padding": lambda: Case(b'{"inputs": "Hi"' + b" " * HUGE + b"}"),
    "most_json_values": lambda: _chat([_user("Hi")], metadata={"list": [[]] * 1_990_000}),
    "deepest_json": lambda: _chat([_user("Hi")], metadata={"list": [_nested(60)] * 60_000}),
    "most_prompt_tokens": lambda: _json(ask([_text(7900, n) for n in range(250)], **BOUNDED)),
    "most_token_ids": lambda: _json({"prompt": [[4 + n] * 7900 for n in range(250)], **BOUNDED}),
    "a_million_stops": lambda: _json(ask("Hi", stop=[1] * 1_000_000), may_refuse=True),
    "own_parameters": lambda: _json(
        {"inputs": ["Hi"] * 3000, "parameters": [BOUNDED | PARAMETERS["logit_bias"]] * 3000}
    ),
    "own_grammars": _many_prompts_with_own_grammars,
    "most_messages": lambda: _chat([_user("a")] * 10_000, truncate=True),
    "huge_messages": lambda: _chat([_user(_text(6000))] * 10_000, truncate=True),
    "most_tools": lambda: _chat(
        [_user("Hi")], tools=_tools(), tool_choice="required", truncate=True
    ),
    "chat_logprobs": lambda: _chat(
        [_user("Hi")], n=128, logprobs=True, top_logprobs=20, max_new_tokens=4000
    ),
    "data_set": lambda: _json_lines(ask(f"{n}", max_new_tokens=1) for n in range(10_000)),
    "data_set_of_samples": lambda: _json_lines(
        ask(f"{n}", n=10, do_sample=True, max_new_tokens=4) for n in range(700)
    ),
    "data_set_of_bad_lines": lambda: Case(b"{\n" * 50_000, JSON_LINES),
    "data_set_with_a_huge_line": lambda: _json_lines([ask(_text(HUGE), truncate=True, **BOUNDED)]),
    "csv_with_stray_quotes": lambda: Case(b'a","b\n' * 2000, CSV, may_refuse=True),
}

# Each entry takes one parameter to its limit. `combine` reads the keys that are not parameters.
PARAMETERS = {
    "long_prompt": {"prompt_length": CONTEXT // 2},
    "long_list": {"is_list": True},
    "stream": {"stream": True},
    "max_new_tokens": {"max_new_tokens": CONTEXT // 2},
    "max_length": {"max_new_tokens": None, "max_length": CONTEXT},
    "min_new_tokens": {"min_new_tokens": CONTEXT // 2, "max_new_tokens": CONTEXT // 2},
    "truncate": {"prompt_length": 64 * CONTEXT, "truncate": CONTEXT // 2},
    "cache_salt": {"cache_salt": "s" * 1024},
    "temperature": {"temperature": 1000, "seed": 2**64 - 1},
    "top_k": {"top_k": 2**31 - 1},
    "top_p": {"top_p": 0.999, "top_k": 0},
    "typical_p": {"do_sample": True, "typical_p": 0.999, "top_k": 0},
    "min_p": {"do_sample": True, "min_p": 1e-9, "top_k": 0},
    "repetition_penalty": {"repetition_penalty": 1000},
    "short_ngrams": {"no_repeat_ngram_size": 2},
    "long_ngrams": {"no_repeat_ngram_size": CONTEXT // 4},
    "penalties": {"presence_penalty": 2, "frequency_penalty": -2},
    "logit_bias": {"logit_bias": {str(token): 1 for token in range(1024)}},
    "stop": {"stop": [f"W{n:04}".ljust(1024, "W") for n in range(64)]},
    "stop_token_ids": {"stop_token_ids": list(range(4, 1028)), "min_new_tokens": 32},
    "eos_token_id": {"eos_token_id": list(range(4, 1028))},
    "n": {"n": 128, "do_sample": True},
    "beams": {"num_beams": 128, "length_penalty": 20, "early_stopping": "never"},
    "return_full_text": {"return_full_text": True},
    "top_n_tokens": {"top_n_tokens": 20},
    "choices": {"grammar": {"type": "choice", "value": [f"{n:036}" for n in range(2499)]}},
    "regex": {"grammar": {"type": "regex", "value": "|".join(f"{n}[a-z]+" for n in range(9000))}},
    "schema": {"grammar": {"type": "json", "value": _object_schema(2000)}},
}


def combine(names):
    """The request that takes all these parameters to their limits, with as many inputs as fit."""
    parameters = dict(BOUNDED)
    for name in names:
        parameters |= PARAMETERS[name]
    if "beams" in names and "truncate" not in names:
        for key in ("prompt_length", "max_length", "max_new_tokens", "min_new_tokens"):
            if parameters.get(key):
                parameters[key] = min(parameters[key], BEAM_LENGTH)
    length = parameters.pop("prompt_length", 8)
    inputs = _text(length, "+".join(names))
    if parameters.pop("is_list", False):
        rows = max(parameters.get("n", 1), parameters.get("num_beams", 1))
        count = min(MAX_ROWS // rows, 1_900_000 // min(length, CONTEXT), HUGE // length)
        inputs = [_text(length, number) for number in range(count)]
    # llguidance has bounds of its own on the work that a large grammar may take.
    may_refuse = "regex" in names or "schema" in names
    return _json(ask(inputs, **parameters), may_refuse)


def _combinations(seed):
    """Every parameter by itself, and then every legal pair, in the order that the seed gives."""
    pairs = list(filter(_is_legal, itertools.combinations(PARAMETERS, 2)))
    random.Random(seed).shuffle(pairs)
    singles = [(name,) for name in PARAMETERS]
    return {"+".join(names): partial(combine, names) for names in singles + pairs}


def _is_legal(pair):
    """A request has one grammar at most, and none with beams."""
    return len({"choices", "regex", "schema", "beams"} & set(pair)) < 2
