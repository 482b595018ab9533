"""`carpool generate`."""

import logging
from typing import Annotated

import typer

from carpool.errors import SetupError
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool.platform import imports
from carpool_deploy.cli.options import (
    ModelOption,
    ParamOption,
    SetOption,
    overrides_from,
    parameters_from,
    piped_lines,
)
from carpool_deploy.cli.printing import print_results
from carpool_deploy.terminal import set_up_logging


def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Without any: one per line of standard input.")
    ] = None,
    model: ModelOption = None,
    settings: SetOption = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The default is 30.")] = None,
    parameters: ParamOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line each.")] = False,
) -> None:
    """Continue prompts, all in one batch."""
    from carpool.api import Model
    from carpool.jobs.parameters import Parameters
    from carpool.service.service import Service
    from carpool_deploy.bundles.bundle import Bundle

    set_up_logging(logging.WARNING)
    shared = parameters_from(parameters)
    if max_new_tokens is not None:
        shared["max_new_tokens"] = max_new_tokens
    Parameters.parse(shared)  # A mistake should not wait for the model to load.
    chosen = Bundle.open().settings(overrides_from(model, settings))
    prompts = prompts or piped_lines()
    if not prompts:
        raise SetupError('no prompt; try: carpool generate "The capital of France is"')
    imports.preload()
    with Model(Service.load(chosen)) as loaded:
        if loaded.task not in GENERATED_TEXT_KEYS:
            raise SetupError(f"this model does {loaded.task}; use carpool run, or Model.predict")
        print_results(loaded.map(prompts, **shared), as_json)
