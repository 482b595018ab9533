"""The `carpool` command."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path

import typer

from carpool.errors import CarpoolError
from carpool_deploy.commands import asking, data_sets, measuring, serving, shipping
from carpool_deploy.commands.serving import DJL_FROM_FILE, DJL_MODES
from carpool_deploy.terminal import say

app = typer.Typer(
    help="Batched inference in which every input gets the answer it would get alone.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    *(serving.serve, asking.generate, asking.invoke),
    *(data_sets.run, data_sets.transform, data_sets.tune),
    *(shipping.bundle, shipping.deploy, shipping.status, shipping.logs, shipping.delete),
    *(measuring.plan, measuring.bench),
):
    app.command()(command)
app.command("compile")(serving.compile_shapes)


def main() -> None:
    status = 1

    @atexit.register  # The first to be registered is the last to run.
    def skip_teardown() -> None:
        """Python would spend two seconds on taking torch and transformers apart."""
        with suppress(OSError):
            sys.stdout.flush()
            os._exit(status)

    status = _run(_with_djl_mode(sys.argv[1:]) or ["--help"])
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    try:
        return int(app(arguments, prog_name="carpool", standalone_mode=False) or 0)
    except CarpoolError as error:
        say(f"carpool: {error}")
        return 1
    except typer.TyperException as error:
        say(f"carpool: {error.format_message()} See carpool --help.")
        return 2


def _with_djl_mode(arguments: list[str]) -> list[str]:
    """Typer has no options whose value may be left out."""
    completed = []
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        is_bare = following.startswith("-") or (
            following not in DJL_MODES and Path(following).is_dir()
        )
        completed.append(f"--djl={DJL_FROM_FILE}" if argument == "--djl" and is_bare else argument)
    return completed
