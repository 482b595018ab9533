"""`carpool run`."""

import logging
from typing import Annotated

import typer

from carpool.errors import SetupError
from carpool_deploy.cli.options import (
    ColumnOption,
    EncodingOption,
    FormatOption,
    HeaderOption,
    InputArgument,
    ModelOption,
    OutputOption,
    OverwriteOption,
    ParamOption,
    RegionOption,
    SetOption,
    SkipLinesOption,
    TemplateOption,
    overrides_from,
    parameters_from,
)
from carpool_deploy.terminal import set_up_logging


def run(
    source: InputArgument,
    output: OutputOption,
    model: ModelOption = None,
    settings: SetOption = None,
    parameters: ParamOption = None,
    column: ColumnOption = None,
    template: TemplateOption = None,
    kind: FormatOption = None,
    encoding: EncodingOption = None,
    header: HeaderOption = True,
    skip_lines: SkipLinesOption = 0,
    overwrite: OverwriteOption = False,
    endpoint: Annotated[str | None, typer.Option(help="A URL or a SageMaker name.")] = None,
    region: RegionOption = None,
    ray: Annotated[bool, typer.Option("--ray", help="At RAY_ADDRESS, or locally.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Ray actors.")] = None,
) -> None:
    """Answer a whole data set. The same command continues after a crash."""
    from carpool_deploy.bulk import job, runners
    from carpool_deploy.bulk.dataset import Dataset, ReadOptions
    from carpool_deploy.bulk.on_ray import OnRay
    from carpool_deploy.bulk.remote import Remote
    from carpool_deploy.bundles.bundle import Bundle
    from carpool_deploy.client.client import Client

    set_up_logging(logging.WARNING)
    if endpoint and (ray or model or settings):
        raise SetupError("an endpoint has its own model; leave out --model, --set and --ray")
    if workers and not ray:
        raise SetupError("--workers needs --ray")
    runner: runners.BulkRunner
    if endpoint:
        runner = Remote(Client(endpoint, region=region))
    else:
        chosen = Bundle.open().settings(overrides_from(model, settings))
        runner = OnRay(chosen, workers) if ray else runners.InProcess(chosen)
    shared = parameters_from(parameters)
    options = ReadOptions(column, template, kind, encoding, header, shared, skip_lines)
    state = job.run(Dataset(source, options), output, runner, overwrite)
    raise typer.Exit(1 if state.failed else 0)
