import json

import pytest

from carpool.protocol.tool_calls import Tool, ToolCallReader

TOOLS = [Tool.parse({"type": "function", "function": {"name": name}}) for name in ("add", "now")]
ADD = '{"name": "add", "arguments": {"a": 1}}'
LLAMA_ADD = '{"name": "add", "parameters": {"a": 1}}'
LLAMA_NOW = '{"name": "now", "parameters": {}}'


@pytest.mark.parametrize(
    ("text", "prose", "calls"),
    [
        (f"<tool_call>\n{ADD}\n</tool_call>", "", [("add", {"a": 1})]),
        (
            f"Sure.\n<tool_call>{ADD}</tool_call>\n<tool_call>{ADD}",
            "Sure.",
            [("add", {"a": 1})] * 2,
        ),
        (LLAMA_ADD, "", [("add", {"a": 1})]),
        (f"<|python_tag|>{LLAMA_ADD}; {LLAMA_NOW}", "", [("add", {"a": 1}), ("now", {})]),
        ("1 < 2 and <tool is no tag ", None, []),
        ('{"name": "other", "arguments": {}}', None, []),
        ('{"answer": 42}', None, []),
        ('<tool_call>{"name": "add", "argum', None, []),
        (f"For example {ADD}", None, []),
    ],
)
@pytest.mark.parametrize("piece_size", [1, 4, 999])
def test_calls_are_found_and_no_other_text_is_lost(text, prose, calls, piece_size):
    reader = ToolCallReader(TOOLS)
    pieces = [reader.feed(text[n : n + piece_size]) for n in range(0, len(text), piece_size)]
    rest, found = reader.finish()
    assert "".join(pieces) + rest == (text if prose is None else prose)
    functions = [call["function"] for call in found]
    assert [(f["name"], json.loads(f["arguments"])) for f in functions] == calls


def test_prose_is_not_held_back():
    assert ToolCallReader(TOOLS).feed("Hello there") == "Hello there"


@pytest.mark.parametrize(("opening", "piece"), [("", " "), ("Hi", "\n"), ("<tool_call>", "a<")])
def test_held_text_is_not_read_again(monkeypatch, opening, piece):
    reader = ToolCallReader(TOOLS)
    find_call, lengths = reader._find_call, []
    monkeypatch.setattr(
        reader, "_find_call", lambda text: lengths.append(len(text)) or find_call(text)
    )
    sent = "".join(reader.feed(text) for text in [opening, *[piece] * 1000])
    assert sent + reader.finish()[0] == opening + piece * 1000
    assert max(lengths) <= max(len(opening), len(piece))
