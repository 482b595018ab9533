"""Tools that a chat offers, and the calls that a model writes into its text."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from carpool.errors import BadRequest, unknown
from carpool.jobs.chat import CLOSE_TAG, OPEN_TAG
from carpool.jobs.fields import Fields

_PYTHON_TAG = "<|python_tag|>"
_BETWEEN_CALLS = re.compile(rf"(?:[\s;]|{OPEN_TAG}|{CLOSE_TAG}|{re.escape(_PYTHON_TAG)})*")

Call = dict[str, object]


class Function(Fields):
    """A function that the model may call."""

    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    """One entry of a chat's `tools`."""

    type: Literal["function"]
    function: Function


def callable_tools(tools: list[Tool], choice: object) -> tuple[list[Tool], bool]:
    """The tools that `tool_choice` allows, and whether one must be called."""
    match choice:
        case "none":
            return [], False
        case "auto":
            return tools, False
        case "required" | {"function": {"name": str()}} if not tools:
            raise BadRequest("tool_choice forces a call, but tools is empty")
        case "required":
            return tools, True
        case {"function": {"name": str() as name}}:
            by_name = {tool.function.name: tool for tool in tools}
            if name not in by_name:
                raise BadRequest("tool_choice names an " + unknown("tool", name, by_name))
            return [by_name[name]], True
    raise BadRequest('tool_choice must be "none", "auto", "required" or name a function')


def forcing_grammar(tools: Sequence[Tool]) -> dict[str, object]:
    """A schema that admits exactly one call of one of the tools."""
    arguments = {
        f"tool{number}": _rebase(
            {"type": "object", **(tool.function.parameters or {"additionalProperties": False})},
            f"#/$defs/tool{number}",
        )
        for number, tool in enumerate(tools)
    }
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": tool.function.name},
                "arguments": {"$ref": f"#/$defs/{key}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for key, tool in zip(arguments, tools, strict=True)
    ]
    return {"type": "json", "value": {"anyOf": calls, "$defs": arguments}}


def _rebase(schema: Any, root: str) -> Any:
    """Keeps a schema's own references valid once it is nested under `root`."""
    if isinstance(schema, list):
        return [_rebase(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: root + value[1:]
        if key == "$ref" and isinstance(value, str) and value.startswith("#")
        else _rebase(value, root)
        for key, value in schema.items()
    }


class ToolCallReader:
    """A parser of one answer, which lets prose through and holds back what may be a call."""

    def __init__(self, tools: Sequence[Tool], parallel: bool = True) -> None:
        self._names = {tool.function.name for tool in tools}
        self._parallel = parallel
        self._held = ""
        self._at_start = True

    def feed(self, text: str) -> str:
        if not self._names:
            return text
        self._held += text
        prose = self._held[: self._call_start()].rstrip()
        self._held = self._held[len(prose) :]
        self._at_start = self._at_start and not prose
        return prose

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the prose, and the calls. Text that is not a valid call stays text."""
        calls, position = [], 0
        while True:
            between = _BETWEEN_CALLS.match(self._held, position)
            assert between  # The pattern matches the empty string.
            try:
                value, end = json.JSONDecoder().raw_decode(self._held, between.end())
            except (ValueError, RecursionError):
                break
            if not (call := self._as_call(value)):
                break
            calls.append(call)
            position = end
        if not calls:
            return self._held, []
        return self._held[between.end() :], calls if self._parallel else calls[:1]

    def _call_start(self) -> int:
        opening = self._held.lstrip()
        if self._at_start and (
            opening.startswith(("{", _PYTHON_TAG)) or _PYTHON_TAG.startswith(opening)
        ):
            return 0
        if OPEN_TAG in self._held:
            return self._held.index(OPEN_TAG)
        bracket = self._held.rfind("<")
        may_be_tag = bracket >= 0 and OPEN_TAG.startswith(self._held[bracket:])
        return bracket if may_be_tag else len(self._held)

    def _as_call(self, value: object) -> Call | None:
        match value:
            case {"name": str() as name, "arguments": dict() as arguments} | {
                "name": str() as name,
                "parameters": dict() as arguments,
            } if name in self._names:
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                call_id = f"call_{uuid.uuid4().hex[:24]}"
                return {"id": call_id, "type": "function", "function": function}
        return None
