"""`carpool run`, `transform` and `tune`: the commands that read a data set."""

import json
import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from carpool.errors import SetupError
from carpool_deploy.commands.options import (
    BucketOption,
    DryRunOption,
    ImageOption,
    KmsOption,
    ModelOption,
    ParamOption,
    RegionOption,
    RoleOption,
    SecurityGroupOption,
    SetOption,
    SubnetOption,
    TagOption,
    TokenOption,
    overrides_from,
    pairs,
    parameters_from,
)
from carpool_deploy.terminal import say, set_up_logging

InputArgument = Annotated[
    str, typer.Argument(metavar="IN", help="A file or a folder of media, here or on S3.")
]
OutputOption = Annotated[str, typer.Option("--output", "-o", help=".jsonl, .csv or .parquet")]
ColumnOption = Annotated[str | None, typer.Option(help="Unset: inputs, or the only one.")]
TemplateOption = Annotated[str | None, typer.Option(help='Such as "Summarise: {body}".')]
FormatOption = Annotated[
    str | None, typer.Option("--format", help="The input's: jsonl, json, csv, parquet or text.")
]
EncodingOption = Annotated[str | None, typer.Option(help="Unset: UTF-8 or UTF-16.")]
HeaderOption = Annotated[bool, typer.Option(help="Whether a CSV has one.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Start again.")]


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
    overwrite: OverwriteOption = False,
    endpoint: Annotated[str | None, typer.Option(help="A URL or a SageMaker name.")] = None,
    region: RegionOption = None,
    ray: Annotated[bool, typer.Option("--ray", help="At RAY_ADDRESS, or locally.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Ray actors.")] = None,
) -> None:
    """Answer a whole data set. The same command continues after a crash."""
    from carpool_deploy.bulk import job, runners
    from carpool_deploy.bulk.dataset import Dataset, Reading
    from carpool_deploy.bulk.on_ray import OnRay
    from carpool_deploy.bundles.bundle import Bundle
    from carpool_deploy.client.client import Client

    set_up_logging(logging.WARNING)
    if endpoint and (ray or model or settings):
        raise SetupError("an endpoint has its own model; leave out --model, --set and --ray")
    if workers and not ray:
        raise SetupError("--workers needs --ray")
    runner: runners.Runner
    if endpoint:
        runner = runners.Remote(Client(endpoint, region=region))
    else:
        chosen = Bundle.open().settings(overrides_from(model, settings))
        runner = OnRay(chosen, workers) if ray else runners.InProcess(chosen)
    reading = Reading(column, template, kind, encoding, header, parameters_from(parameters))
    raise typer.Exit(bool(job.run(Dataset(source, reading), output, runner, overwrite).failed))


def transform(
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
    overwrite: OverwriteOption = False,
    name: Annotated[str, typer.Option(help="Of the job and its model.")] = "carpool-transform",
    role: RoleOption = None,
    region: RegionOption = None,
    instance_type: str = "ml.g5.xlarge",
    instances: int = 1,
    image: ImageOption = None,
    bucket: BucketOption = None,
    weights: Annotated[bool, typer.Option("--weights", help="Upload the model.")] = False,
    send_token: TokenOption = False,
    subnets: SubnetOption = None,
    security_groups: SecurityGroupOption = None,
    kms_key: KmsOption = None,
    tags: TagOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Answer a whole data set with SageMaker Batch Transform."""
    from carpool_deploy.account import Account
    from carpool_deploy.aws.deployment import Deployment
    from carpool_deploy.aws.dry_run import DryRun
    from carpool_deploy.aws.transform import Transform
    from carpool_deploy.bulk import job
    from carpool_deploy.bulk.dataset import Dataset, Reading

    set_up_logging(logging.WARNING)
    reading = Reading(column, template, kind, encoding, header, parameters_from(parameters))
    dataset = Dataset(source, reading)
    asked = Deployment(
        name=name,
        settings=overrides_from(model, settings),
        role=role,
        instance_type=instance_type,
        instances=instances,
        image=image,
        bucket=bucket,
        stage_weights=weights,
        send_token=send_token,
        subnets=subnets or (),
        security_groups=security_groups or (),
        kms_key=kms_key,
        tags=pairs("--tag", tags),
    )
    runner = Transform((DryRun if dry_run else Account)(region), asked)
    if dry_run:
        runner.start(dataset)
        return
    failed = job.run(dataset, output, runner, overwrite).failed
    say(f"To remove the job's files from S3: carpool delete {name}")
    raise typer.Exit(bool(failed))


def tune(
    source: InputArgument,
    model: ModelOption = None,
    settings: SetOption = None,
    parameters: ParamOption = None,
    column: ColumnOption = None,
    template: TemplateOption = None,
    kind: FormatOption = None,
    encoding: EncodingOption = None,
    header: HeaderOption = True,
    latency_ms: Annotated[float | None, typer.Option(min=1, help="The goal for p95.")] = None,
    budget: Annotated[float, typer.Option(min=1, help="Seconds of measuring.")] = 120,
    shapes: Annotated[bool, typer.Option("--shapes", help="Choose fixed shapes.")] = False,
    price: Annotated[float | None, typer.Option(min=0, help="Of this machine, per hour.")] = None,
    write: Annotated[bool, typer.Option("--write", help="Into ./serving.properties.")] = False,
    page: Annotated[Path, typer.Option("--report")] = Path("tune.html"),
    grid: Annotated[bool, typer.Option("--grid", help="Check it against a full grid.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure settings on sample inputs, and recommend some."""
    from carpool.checkpoints.faults import explained
    from carpool_deploy.bulk.dataset import Dataset, Reading
    from carpool_deploy.bundles.bundle import Bundle
    from carpool_deploy.tuning import report
    from carpool_deploy.tuning.sample import take_sample
    from carpool_deploy.tuning.search import Search

    set_up_logging(logging.WARNING)
    opened, overrides = Bundle.open(), overrides_from(model, settings)
    chosen = opened.settings(overrides)
    reading = Reading(column, template, kind, encoding, header, parameters_from(parameters))
    with closing(
        Search(chosen, take_sample(Dataset(source, reading)), budget, latency_ms)
    ) as search:
        best = search.run(with_shapes=shapes or bool(chosen.shapes))
        result = report.summarise(search, best, chosen, price)
        if grid:
            result["share_of_grid_best"] = share = search.grid(best.choice)
            say(f"Measured again, the choice reaches {share:.0%} of the grid's best.")
    print(json.dumps(result, indent=2) if as_json else report.settings_text(result))
    with explained("cannot write the result"):
        page.write_text(report.page(result), encoding="utf-8")
        say(f"{report.verdict(result)} The report is {page}.")
        if write:
            say(f"Wrote {report.write_settings(opened.folder, overrides, result['settings'])}")
