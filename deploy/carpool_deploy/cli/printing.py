"""Prints the answers of `carpool generate` and `carpool invoke`."""

from collections.abc import Iterable
from typing import Any

import typer

from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool_deploy.terminal import escape_control_chars, say


def print_results(results: Iterable[Any], as_json: bool) -> None:
    from carpool.jobs.encoding import to_json

    failed = False
    for number, result in enumerate(results, start=1):
        is_error = isinstance(result, dict) and "error" in result
        failed |= is_error
        if as_json:
            print(to_json(result), flush=True)
        elif is_error:
            say(f"carpool: prompt {number}: {escape_control_chars(result['error'])}")
        else:
            for line in _texts(result) or [to_json(result)]:
                print(escape_control_chars(line), flush=True)
    raise typer.Exit(int(failed))


def _texts(result: Any) -> list[str]:
    answers = result if isinstance(result, list) else [result]
    keys = GENERATED_TEXT_KEYS.values()
    return [each[key] for each in answers for key in keys if isinstance(each, dict) and key in each]


def print_stream(chunks: Iterable[dict[str, Any]], as_json: bool) -> None:
    """The first answer is shown live. The others arrive mixed with it, so they follow it whole."""
    from carpool.jobs.encoding import to_json

    failed, later = False, {}
    for chunk in chunks:
        failed |= "error" in chunk
        answer = chunk["index"], chunk.get("sequence", 0)
        if as_json:
            print(to_json(chunk), flush=True)
        elif "error" in chunk:
            say(f"carpool: prompt {chunk['index'] + 1}: {escape_control_chars(chunk['error'])}")
        elif answer == (0, 0):
            is_last = any(text is not None for text in _texts(chunk))
            text = escape_control_chars(chunk["token"]["text"])
            print(text, end="\n" if is_last else "", flush=True)
        else:
            later[answer] = _texts(chunk)
    for answer in sorted(later):
        print(*map(escape_control_chars, filter(None, later[answer])))
    raise typer.Exit(int(failed))
