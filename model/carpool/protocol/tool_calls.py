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
        self._held: list[str] = []
        """Text that is withheld and need not be read again: white space, or the calls so far."""
        self._partial_tag = ""
        """The text after that, if it may be the start of a tag."""
        self._at_start = True
        self._in_calls = False

    def feed(self, text: str) -> str:
        """The prose that can be sent now. The work is in proportion to `text` alone."""
        if not self._names:
            return text
        if self._in_calls:
            self._held.append(text)
            return ""
        text = self._partial_tag + text
        start, self._in_calls = self._find_call(text)
        before, rest = text[:start], text[start:]
        prose = before.rstrip()
        space = before[len(prose) :]
        if prose:
            prose = "".join(self._held) + prose
            self._held.clear()
            self._at_start = False
        self._held.append(space + rest if self._in_calls else space)
        self._partial_tag = "" if self._in_calls else rest
        return prose

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the prose, and the calls. Text that is not a valid call stays text."""
        held = "".join(self._held) + self._partial_tag
        calls, position = [], 0
        while True:
            between = _BETWEEN_CALLS.match(held, position)
            assert between  # The pattern matches the empty string.
            try:
                value, end = json.JSONDecoder().raw_decode(held, between.end())
            except (ValueError, RecursionError):
                break
            if not (call := self._as_call(value)):
                break
            calls.append(call)
            position = end
        if not calls:
            return held, []
        return held[between.end() :], calls if self._parallel else calls[:1]

    def _find_call(self, text: str) -> tuple[int, bool]:
        """Where a call may start in the text, and whether its opening is complete."""
        opening = text.lstrip()
        if self._at_start and opening.startswith(("{", _PYTHON_TAG)):
            return 0, True
        if self._at_start and _PYTHON_TAG.startswith(opening):
            return len(text) - len(opening), False
        if OPEN_TAG in text:
            return text.index(OPEN_TAG), True
        bracket = text.rfind("<")
        may_be_tag = bracket >= 0 and OPEN_TAG.startswith(text[bracket:])
        return (bracket if may_be_tag else len(text)), False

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
