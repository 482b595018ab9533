"""`carpool bench` and `carpool plan`."""

import json
import logging
from typing import Annotated

import typer

from carpool.errors import SetupError
from carpool_deploy.commands.options import (
    ModelOption,
    SetOption,
    overrides_from,
)
from carpool_deploy.terminal import set_up_logging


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
    bulk: Annotated[
        bool, typer.Option("--bulk", help="Measure carpool run at 1x and 10x the rows instead.")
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
    overrides = overrides_from(model, settings)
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
    elif bulk:
        from carpool_deploy.bench import bulk as bulk_runs

        figures = bulk_runs.measure(overrides, runs)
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
    from carpool_deploy.bundles.bundle import Bundle

    set_up_logging(logging.WARNING)
    chosen = Bundle.open().settings(overrides_from(named or model, settings))
    from carpool_deploy.planning.plan import make_plan, show

    result = make_plan(chosen, length)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
