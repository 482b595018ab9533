"""`carpool compile`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from carpool_deploy.cli.options import ModelOption, SetOption, overrides_from
from carpool_deploy.terminal import set_up_logging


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
