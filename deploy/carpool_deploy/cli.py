"""The `carpool` command."""

import sys
from pathlib import Path

import typer

from carpool.errors import CarpoolError
from carpool_deploy.commands import asking, data_sets, measuring, serving, shipping
from carpool_deploy.commands.serving import DJL_FROM_FILE, DJL_MODES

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
            following not in DJL_MODES and Path(following).is_dir()
        )
        completed.append(f"--djl={DJL_FROM_FILE}" if argument == "--djl" and is_bare else argument)
    return completed
