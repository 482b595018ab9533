"""`carpool deploy`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from carpool_deploy.cli.options import (
    BucketOption,
    DryRunOption,
    ImageOption,
    KmsOption,
    ModelOption,
    ModeOption,
    NameArgument,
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
from carpool_deploy.terminal import set_up_logging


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
    from carpool_deploy.sagemaker.deploy import deploy as deploy_endpoint

    set_up_logging(logging.WARNING)
    deploy_endpoint(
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
