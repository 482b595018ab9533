"""The `carpool` command. Imports are inside the commands, so that --help is quick."""

import json
import logging
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from carpool.errors import CarpoolError, SetupError, quote
from carpool.task_names import GENERATED_TEXT_KEYS
from carpool_deploy.terminal import harmless, set_up_logging

app = typer.Typer(
    help="Batched inference in which every input gets the answer it would get alone.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DJL_MODES = ("rolling", "dynamic")
_DJL_FROM_FILE = "auto"

ModelOption = Annotated[
    str | None, typer.Option("--model", metavar="ID", help="A hub id, a folder or s3://...")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting; may be repeated.")
]


@app.command()
def serve(
    bundle: Annotated[Path | None, typer.Argument(help="A folder with serving.properties.")] = None,
    model: ModelOption = None,
    settings: SetOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    djl: Annotated[
        str | None,
        typer.Option(metavar="[rolling|dynamic]", help="Run under the djl-serving on PATH."),
    ] = None,
) -> None:
    """Serve a model to HTTP, OpenAI and boto3 clients."""
    from carpool_deploy.bundles import Bundle
    from carpool_deploy.hosts import server
    from carpool_deploy.hosts.djl import DjlBackend
    from carpool_deploy.hosts.embedded import EmbeddedBackend

    if djl not in (None, _DJL_FROM_FILE, *_DJL_MODES):
        raise SetupError(f"--djl takes rolling or dynamic, not {quote(djl)}")
    set_up_logging()
    opened = Bundle.open(bundle)
    chosen = opened.settings(_overrides(model, settings))
    if djl is None:
        server.serve(EmbeddedBackend(chosen, opened.folder), host, port)
    else:
        server.serve(DjlBackend(chosen, opened, None if djl == _DJL_FROM_FILE else djl), host, port)


@app.command()
def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Without any: one per line of standard input.")
    ] = None,
    model: ModelOption = None,
    settings: SetOption = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The default is 30.")] = None,
    parameters: Annotated[
        list[str] | None,
        typer.Option("--param", "-p", metavar="KEY=VALUE", help="Such as temperature=0.7."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line each.")] = False,
) -> None:
    """Continue prompts, all in one batch."""
    from carpool.api import Model
    from carpool.protocol.parameters import Parameters
    from carpool.protocol.wire import to_json
    from carpool.service import Service
    from carpool_deploy.bundles import Bundle

    set_up_logging(logging.WARNING)
    asked = {key: _json_or_text(text) for key, text in _pairs("--param", parameters).items()}
    if max_new_tokens is not None:
        asked["max_new_tokens"] = max_new_tokens
    Parameters.parse(asked)  # A mistake should not wait for the model to load.
    chosen = Bundle.open().settings(_overrides(model, settings))
    prompts = prompts or _piped_lines()
    if not prompts:
        raise SetupError('no prompt; try: carpool generate "The capital of France is"')
    failed = False
    with Model(Service.load(chosen)) as loaded:
        if not (text_key := GENERATED_TEXT_KEYS.get(loaded.task)):
            raise SetupError(f"this model does {loaded.task}; use carpool serve, or Model.predict")
        for number, result in enumerate(loaded.map(prompts, **asked), start=1):
            is_error = isinstance(result, dict) and "error" in result
            failed |= is_error
            if as_json:
                print(to_json(result), flush=True)
            elif is_error:
                print(f"carpool: prompt {number}: {result['error']}", file=sys.stderr)
            else:
                for answer in result if isinstance(result, list) else [result]:
                    print(harmless(answer[text_key]), flush=True)
    raise typer.Exit(int(failed))


@app.command()
def bench(
    model: ModelOption = None,
    settings: SetOption = None,
    workloads: Annotated[
        list[str] | None,
        typer.Option("--workload", metavar="NAME", help="The default is all five."),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Runs of each; the median counts.")] = 3,
    baselines: Annotated[bool, typer.Option(help="Run transformers beside Carpool.")] = True,
    url: Annotated[
        str | None, typer.Option(help="Measure this OpenAI-style server instead.")
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(min=0.001, help="With --url: Poisson arrivals a second. Unset: all at once."),
    ] = None,
    memory: Annotated[
        bool, typer.Option("--memory", help="Compare peak memory for 50 and 500 prompts instead.")
    ] = False,
    classify: Annotated[
        bool, typer.Option("--classify", help="Measure text classification instead.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure output tokens per second, beside transformers or over HTTP."""
    from carpool_deploy.bench import report
    from carpool_deploy.bench.workloads import choose

    set_up_logging(logging.WARNING)
    chosen = choose(workloads)
    overrides = _overrides(model, settings)
    if url and settings:
        raise SetupError("--set cannot change a running server; leave it out with --url")
    if rate and (classify or not url):
        raise SetupError("--rate is for generation, and needs --url")
    if url:
        from carpool_deploy.bench import clients, over_http

        figures = (
            clients.measure(url, runs)
            if classify
            else over_http.measure(url, model, chosen, runs, rate)
        )
    elif classify:
        from carpool_deploy.bench import classification

        figures = classification.measure(overrides, runs)
    elif memory:
        from carpool_deploy.bench.memory import measure

        figures = measure(overrides)
    else:
        from carpool_deploy.bench import in_process

        figures = in_process.measure(overrides, chosen, runs, baselines)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        report.show(figures)


@app.command()
def plan(
    named: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A hub id, a folder or s3://...")
    ] = None,
    model: ModelOption = None,
    settings: SetOption = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="Tokens per request, prompt included. Unset: 2,048.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every type as JSON.")] = False,
) -> None:
    """Show which SageMaker instance types a model fits on, from its config alone."""
    from carpool_deploy.bundles import Bundle

    set_up_logging(logging.WARNING)
    chosen = Bundle.open().settings(_overrides(named or model, settings))
    from carpool_deploy.planning.plan import make_plan, show

    result = make_plan(chosen, length)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


@app.command("compile")
def compile_shapes(
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder.")],
    model: ModelOption = None,
    settings: SetOption = None,
    kind: Annotated[str, typer.Option("--format", metavar="export|torchscript")] = "export",
) -> None:
    """Write a folder of fixed-shape programs, for --set shapes=1,4,8x32,128."""
    from carpool_deploy.bundles import Bundle

    set_up_logging()
    chosen = Bundle.open().settings(_overrides(model, settings))
    from carpool_deploy.compiling import write_folder

    write_folder(chosen, output, kind)
    print(f"Serve it with: carpool serve --model {shlex.quote(str(output.resolve()))}")


def main() -> None:
    try:
        arguments = _with_djl_mode(sys.argv[1:]) or ["--help"]
        sys.exit(app(arguments, prog_name="carpool", standalone_mode=False))
    except CarpoolError as error:
        sys.exit(f"carpool: {error}")
    except typer.TyperException as error:
        print(f"carpool: {error.format_message()} See carpool --help.", file=sys.stderr)
        sys.exit(2)


def _with_djl_mode(arguments: list[str]) -> list[str]:
    """Typer has no options whose value may be left out."""
    completed = []
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        is_bare = following.startswith("-") or (
            following not in _DJL_MODES and Path(following).is_dir()
        )
        completed.append(f"--djl={_DJL_FROM_FILE}" if argument == "--djl" and is_bare else argument)
    return completed


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    pairs = {}
    for item in given or []:
        key, equals, value = item.partition("=")
        if not equals:
            raise SetupError(f"{option} takes KEY=VALUE, not {quote(item)}")
        pairs[key.strip()] = value
    return pairs


def _overrides(model: str | None, settings: list[str] | None) -> dict[str, object]:
    pairs = _pairs("--set", settings)
    overrides: dict[str, object] = {key.removeprefix("option."): pairs[key] for key in pairs}
    return overrides | {"model_id": model} if model else overrides


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _piped_lines() -> list[str]:
    from carpool.protocol.wire import decode_text

    if sys.stdin.isatty():
        return []
    lines = decode_text(sys.stdin.buffer.read()).replace("\r\n", "\n").replace("\r", "\n")
    return [line for line in lines.split("\n") if line.strip()]
