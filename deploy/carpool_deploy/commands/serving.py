"""`carpool serve` and `carpool compile`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from carpool.errors import SetupError, quote
from carpool_deploy.api_key import VARIABLE, api_key
from carpool_deploy.commands.options import BundleArgument, ModelOption, SetOption, overrides_from
from carpool_deploy.terminal import set_up_logging

DJL_MODES = ("rolling", "dynamic")
DJL_FROM_FILE = "auto"


def serve(
    bundle: BundleArgument = None,
    model: ModelOption = None,
    settings: SetOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    djl: Annotated[
        str | None,
        typer.Option(metavar="[rolling|dynamic]", help="Run under the djl-serving on PATH."),
    ] = None,
    key: Annotated[
        str | None, typer.Option("--api-key", help=f"Ask callers for this key. Unset: ${VARIABLE}.")
    ] = None,
    async_bucket: Annotated[
        str | None, typer.Option(help="An S3 bucket for asynchronous calls. Unset: memory.")
    ] = None,
) -> None:
    """Serve a model to HTTP, OpenAI and boto3 clients."""
    from carpool_deploy.bundles.bundle import Bundle
    from carpool_deploy.hosts import server
    from carpool_deploy.hosts.djl import DjlBackend
    from carpool_deploy.hosts.embedded import EmbeddedBackend

    if djl not in (None, DJL_FROM_FILE, *DJL_MODES):
        raise SetupError(f"--djl takes rolling or dynamic, not {quote(djl)}")
    set_up_logging()
    opened = Bundle.open(bundle)
    chosen = opened.settings(overrides_from(model, settings))
    backend = (
        DjlBackend(chosen, opened, None if djl == DJL_FROM_FILE else djl)
        if djl
        else EmbeddedBackend(chosen, opened.folder)
    )
    server.serve(backend, host, port, api_key(key), async_bucket)


def compile_shapes(
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder.")],
    model: ModelOption = None,
    settings: SetOption = None,
    kind: Annotated[str, typer.Option("--format", metavar="export|torchscript")] = "export",
) -> None:
    """Write a folder of fixed-shape programs, for --set shapes=1,4,8x32,128."""
    from carpool_deploy.bundles.bundle import Bundle

    set_up_logging()
    chosen = Bundle.open().settings(overrides_from(model, settings))
    from carpool_deploy.compiling import write_folder

    write_folder(chosen, output, kind)
    print(f"Serve it with: carpool serve --model {shlex.quote(str(output.resolve()))}")
