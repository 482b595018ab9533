"""`carpool generate` and `carpool invoke`: a few inputs in, their answers on the screen."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from carpool import startup
from carpool.errors import SetupError
from carpool.task_names import GENERATED_TEXT_KEYS
from carpool_deploy.commands.options import (
    ModelOption,
    ParamOption,
    RegionOption,
    SetOption,
    overrides_from,
    parameters_from,
    piped_lines,
)
from carpool_deploy.terminal import harmless, say, set_up_logging


def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Without any: one per line of standard input.")
    ] = None,
    model: ModelOption = None,
    settings: SetOption = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The default is 30.")] = None,
    parameters: ParamOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line each.")] = False,
) -> None:
    """Continue prompts, all in one batch."""
    from carpool.api import Model
    from carpool.protocol.parameters import Parameters
    from carpool.service import Service
    from carpool_deploy.bundles.bundle import Bundle

    set_up_logging(logging.WARNING)
    asked = parameters_from(parameters)
    if max_new_tokens is not None:
        asked["max_new_tokens"] = max_new_tokens
    Parameters.parse(asked)  # A mistake should not wait for the model to load.
    chosen = Bundle.open().settings(overrides_from(model, settings))
    prompts = prompts or piped_lines()
    if not prompts:
        raise SetupError('no prompt; try: carpool generate "The capital of France is"')
    startup.preload()
    with Model(Service.load(chosen)) as loaded:
        if loaded.task not in GENERATED_TEXT_KEYS:
            raise SetupError(f"this model does {loaded.task}; use carpool run, or Model.predict")
        _print_results(loaded.map(prompts, **asked), as_json)


def invoke(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Without any: one per line of standard input.")
    ] = None,
    endpoint: Annotated[
        str, typer.Option(help="A URL, or a SageMaker endpoint's name.")
    ] = "http://127.0.0.1:8080",
    files: Annotated[
        list[Path] | None, typer.Option("--file", help="An image or audio file; may be repeated.")
    ] = None,
    body: Annotated[Path | None, typer.Option(help="Send this JSON file as it is.")] = None,
    parameters: ParamOption = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print tokens as they come.")] = False,
    asynchronous: Annotated[
        bool, typer.Option("--async", help="For an asynchronous endpoint.")
    ] = False,
    region: RegionOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line each.")] = False,
) -> None:
    """Call a local server or a SageMaker endpoint."""
    from carpool.checkpoints.faults import explained
    from carpool_deploy.client.client import Client

    if stream and asynchronous:
        raise SetupError("an asynchronous call cannot stream; choose one")
    if body and (prompts or files or parameters or stream):
        raise SetupError("--body is the whole request; leave out inputs, --param and --stream")
    client, asked = Client(endpoint, region=region), parameters_from(parameters)
    with explained("cannot read the input"):
        whole = body.read_bytes() if body else None
        inputs = [*(prompts or []), *(file.read_bytes() for file in files or [])]
    if whole is not None:
        print(harmless(client.send(whole, asynchronous=asynchronous).decode(errors="replace")))
    elif not (inputs := inputs or [*piped_lines()]):
        raise SetupError('no input; try: carpool invoke "The capital of France is"')
    elif stream:
        _print_stream(client.stream(inputs, asked), as_json)
    elif asynchronous:
        pending = client.submit(inputs, asked)
        say(f"Waiting for {', '.join(pending.output_locations)}")
        _print_results(pending.result(), as_json)
    else:
        _print_results(client.predict(inputs, asked), as_json)


def _print_results(results: Iterable[Any], as_json: bool) -> None:
    from carpool.protocol.wire import to_json

    failed = False
    for number, result in enumerate(results, start=1):
        is_error = isinstance(result, dict) and "error" in result
        failed |= is_error
        if is_error and not as_json:
            say(f"carpool: prompt {number}: {harmless(result['error'])}")
        else:
            for line in (not as_json and _texts(result)) or [to_json(result)]:
                print(line if as_json else harmless(line), flush=True)
    raise typer.Exit(int(failed))


def _texts(result: Any) -> list[str]:
    answers = result if isinstance(result, list) else [result]
    keys = GENERATED_TEXT_KEYS.values()
    return [each[key] for each in answers for key in keys if isinstance(each, dict) and key in each]


def _print_stream(chunks: Iterable[dict[str, Any]], as_json: bool) -> None:
    """The first answer is shown live. The others arrive mixed with it, so they follow it whole."""
    from carpool.protocol.wire import to_json

    failed, later = False, {}
    for chunk in chunks:
        failed |= "error" in chunk
        place = chunk["index"], chunk.get("sequence", 0)
        if as_json:
            print(to_json(chunk), flush=True)
        elif "error" in chunk:
            say(f"carpool: prompt {chunk['index'] + 1}: {harmless(chunk['error'])}")
        elif place == (0, 0):
            is_last = any(text is not None for text in _texts(chunk))
            print(harmless(chunk["token"]["text"]), end="\n" * is_last, flush=True)
        else:
            later[place] = _texts(chunk)
    for place in sorted(later):
        print(*map(harmless, filter(None, later[place])))
    raise typer.Exit(int(failed))
