"""`carpool bundle`, `deploy`, `status`, `logs` and `delete`."""

import json
import logging
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from carpool.errors import SetupError
from carpool_deploy.commands.options import (
    BucketOption,
    BundleArgument,
    DryRunOption,
    ImageOption,
    KmsOption,
    ModelOption,
    RegionOption,
    RoleOption,
    SecurityGroupOption,
    SetOption,
    SubnetOption,
    TagOption,
    TokenOption,
    overrides_from,
    pairs,
)
from carpool_deploy.terminal import harmless, say, set_up_logging

NameArgument = Annotated[str, typer.Argument(help="The endpoint's name.")]
ModeOption = Annotated[
    str | None, typer.Option(metavar="rolling|dynamic", help="Unset: what the bundle says.")
]


def bundle(
    source: BundleArgument = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder, or a name ending in .tar.gz.")
    ] = None,
    model: ModelOption = None,
    settings: SetOption = None,
    mode: ModeOption = None,
    weights: Annotated[bool, typer.Option("--weights", help="Include the model.")] = False,
    wheels: Annotated[
        bool, typer.Option("--wheels", help="Include the requirements, for use with no network.")
    ] = False,
    check: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Lint this DJL model directory instead.")
    ] = None,
) -> None:
    """Write a DJL model directory or model.tar.gz, or check one."""
    from carpool.machine import MIB
    from carpool_deploy.bundles.bundle import Bundle, unpacked
    from carpool_deploy.bundles.contents import gather, task_of
    from carpool_deploy.bundles.lint import lint
    from carpool_deploy.bundles.writing import write

    set_up_logging(logging.WARNING)
    if bool(check) == bool(output):
        raise SetupError("give either -o model.tar.gz or --check DIR")
    if check:
        findings = lint(unpacked(check))
        print(harmless("\n".join(map(": ".join, findings))) or "No traps found.")
        raise typer.Exit(any(finding.level == "error" for finding in findings))
    assert output
    opened = Bundle.open(source)
    chosen = opened.settings(overrides_from(model, settings))
    contents = gather(opened, chosen, task_of(chosen), mode, weights, wheels)
    write(contents, output)
    print(f"Wrote {output}: {len(contents.files)} files, {contents.size / MIB:,.1f} MiB unpacked")


def deploy(
    name: NameArgument,
    source: Annotated[
        Path | None, typer.Option("--bundle", help="A folder or a model.tar.gz.")
    ] = None,
    model: ModelOption = None,
    settings: SetOption = None,
    mode: ModeOption = None,
    role: RoleOption = None,
    region: RegionOption = None,
    instance_type: str = "ml.g5.xlarge",
    instances: int = 1,
    image: ImageOption = None,
    bucket: BucketOption = None,
    stage_weights: Annotated[
        bool, typer.Option("--stage-weights", help="Upload the model from this machine.")
    ] = False,
    send_token: TokenOption = False,
    min_instances: Annotated[int | None, typer.Option(help="0 needs --async.")] = None,
    max_instances: Annotated[int | None, typer.Option(help="Turns autoscaling on.")] = None,
    target_concurrency: Annotated[int, typer.Option(help="Open requests per instance.")] = 32,
    asynchronous: Annotated[bool, typer.Option("--async", help="Queue requests.")] = False,
    subnets: SubnetOption = None,
    security_groups: SecurityGroupOption = None,
    network_isolation: Annotated[
        bool, typer.Option("--network-isolation", help="Ships the weights and wheels too.")
    ] = False,
    kms_key: KmsOption = None,
    tags: TagOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Create or update a SageMaker endpoint."""
    from carpool_deploy.aws import rollout

    set_up_logging(logging.WARNING)
    rollout.deploy(
        name,
        region=region,
        dry_run=dry_run,
        bundle=source,
        settings=overrides_from(model, settings),
        mode=mode,
        role=role,
        instance_type=instance_type,
        instances=instances,
        image=image,
        bucket=bucket,
        stage_weights=stage_weights,
        send_token=send_token,
        min_instances=min_instances,
        max_instances=max_instances,
        target_concurrency=target_concurrency,
        asynchronous=asynchronous,
        subnets=subnets or (),
        security_groups=security_groups or (),
        network_isolation=network_isolation,
        kms_key=kms_key,
        tags=pairs("--tag", tags),
    )


def status(
    name: Annotated[str | None, typer.Argument(help="Without one: list Carpool's.")] = None,
    region: RegionOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show an endpoint's state."""
    from carpool_deploy.account import Account
    from carpool_deploy.aws import observing

    facts = (
        observing.status(name, region=region) if name else observing.own_endpoints(Account(region))
    )
    lines = [f"{key}: {value}" for key, value in facts.items() if value is not None]
    text = harmless("\n".join(lines)) or "Carpool has no endpoints in this region."
    print(json.dumps(facts, indent=2) if as_json else text)


def logs(
    name: NameArgument,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, max=10_000)] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    region: RegionOption = None,
) -> None:
    """Print an endpoint's last log lines."""
    from carpool_deploy.account import Account
    from carpool_deploy.aws import observing

    account = Account(region)
    more = observing.follow(account, name) if follow else ()
    if not (recent := observing.endpoint_log_lines(account, name, lines)):
        say(f"{name} has no log lines in {account.region} yet.")
    for line in chain(recent, more):
        print(line, flush=True)


def delete(name: NameArgument, region: RegionOption = None, bucket: BucketOption = None) -> None:
    """Remove an endpoint and all that Carpool created for it."""
    from carpool_deploy.aws import removal

    removal.delete(name, region=region, bucket=bucket)
