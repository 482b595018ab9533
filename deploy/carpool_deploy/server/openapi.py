"""The local port's OpenAPI document. Bodies are described by the models that parse them."""

from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from carpool.jobs.parameters import Parameters
from carpool.protocol.dialects.chat import ChatBody
from carpool.protocol.dialects.completions import CompletionBody
from carpool.protocol.dialects.embeddings import EmbeddingsBody
from carpool.protocol.wire import CSV, EVENT_STREAM, JSON, JSON_LINES

Schema = dict[str, Any]

_TEXT, _INTEGER, _BOOLEAN = ({"type": name} for name in ("string", "integer", "boolean"))
_ERRORS = (400, 401, 403, 408, 413, 415, 429, 500, 503)


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _object(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _schemas() -> Schema:
    models = Parameters, ChatBody, CompletionBody, EmbeddingsBody
    _, found = models_json_schema(
        [(model, "validation") for model in models], ref_template=_ref("{model}")["$ref"]
    )
    schemas: Schema = found["$defs"]
    schemas["Grammar"] = _object(
        {"type": {"enum": ["json", "json_schema", "regex", "choice"]}, "value": {}}
    )
    prompt = _either(_TEXT, _list(_INTEGER))
    shared = schemas["Parameters"]["properties"]
    shared["stop"] = _either(_TEXT, shared["stop"])
    for name in ("ChatBody", "CompletionBody"):
        schemas[name]["properties"] |= shared | {"max_tokens": shared["max_new_tokens"]}
    schemas["CompletionBody"]["properties"]["prompt"] = _either(prompt, _list(prompt))
    schemas["InputsBody"] = _object(
        {"inputs": _either(_TEXT, {"type": "object"}, _list(_either(prompt, {"type": "object"})))},
        parameters=_either(_ref("Parameters"), _list(_ref("Parameters")), {"type": "object"}),
        stream=_BOOLEAN,
    )
    schemas["Error"] = _either(
        _object({"error": _TEXT, "code": _INTEGER}),
        _object({"error": _object({"message": _TEXT, "type": _TEXT, "code": _INTEGER})}),
    )
    return schemas


def _operation(summary: str, replies: Schema, bodies: Schema | None = None) -> Schema:
    def content(schemas: Schema) -> Schema:
        return {"content": {kind: {"schema": schema} for kind, schema in schemas.items()}}

    error = {"description": "One line that names the cause", **content({JSON: _ref("Error")})}
    responses = {"200": {"description": summary, **content(replies)}}
    responses |= dict.fromkeys(map(str, _ERRORS), error)
    body = {"requestBody": {"required": True, **content(bodies)}} if bodies else {}
    return {"post" if bodies else "get": {"summary": summary, "responses": responses, **body}}


@cache
def document() -> Schema:
    streams: Schema = {JSON_LINES: {}, EVENT_STREAM: {}}
    usage = _object({"prompt_tokens": _INTEGER, "total_tokens": _INTEGER})
    choices = _list(_object({"index": _INTEGER, "finish_reason": _TEXT}))
    completion = {JSON: _object({"id": _TEXT, "choices": choices, "usage": usage}), **streams}
    listing = _object({"object": {"const": "list"}, "data": _list({"type": "object"})})
    step = _object({"step": _INTEGER, "ms": {"type": "number"}, "inputs": _list(_list(_INTEGER))})
    paths = {
        "/invocations": _operation(
            "A result for one input, or a list of them. Each task has its own shape",
            {JSON: {"type": ["object", "array"]}, **streams},
            {JSON: _ref("InputsBody"), **dict.fromkeys(("text/plain", JSON_LINES, CSV), _TEXT)},
        ),
        "/v1/chat/completions": _operation("OpenAI chat", completion, {JSON: _ref("ChatBody")}),
        "/v1/completions": _operation(
            "OpenAI completions", completion, {JSON: _ref("CompletionBody")}
        ),
        "/v1/embeddings": _operation(
            "OpenAI embeddings", {JSON: listing}, {JSON: _ref("EmbeddingsBody")}
        ),
        "/v1/models": _operation("The one model", {JSON: listing}),
        "/ping": _operation("The server can serve", {JSON: _object({"status": _TEXT})}),
        "/metrics": _operation("Prometheus metrics", {"text/plain": _TEXT}),
        "/timeline": _operation("Who shared the last passes", {JSON: _list(step)}),
    }
    paths["/timeline"]["get"]["parameters"] = [
        {"name": "after", "in": "query", "schema": {**_INTEGER, "minimum": 0}}
    ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Carpool", "version": version("carpool")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": _schemas(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
