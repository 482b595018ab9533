"""The plan for every instance type, as data and as a table."""

from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from carpool.backends.choice import Choice
from carpool.errors import SetupError
from carpool.generation.profile import position_limit
from carpool.jobs.task_names import GENERATION
from carpool.models.checkpoint import Checkpoint
from carpool.models.load_errors import as_load_error
from carpool.platform.units import GIB
from carpool.settings import Settings
from carpool_deploy.bundles.requirements import on_endpoint
from carpool_deploy.planning.footprint import Footprint
from carpool_deploy.planning.instances import INSTANCES
from carpool_deploy.planning.placement import Planner

DEFAULT_LENGTH = 2048


def make_plan(
    settings: Settings, length: int | None, has_module: Callable[[str], bool] | None = None
) -> dict[str, Any]:
    checkpoint = Checkpoint.find(settings, only_json=True)
    config = checkpoint.config()
    length = request_length(config, settings, length)
    settings = replace(settings, task=GENERATION)
    with as_load_error(f"cannot plan for {settings.model_id}"):
        footprint = Footprint(config, settings, bool(checkpoint.adapter))
        planner = Planner(footprint, settings, length, has_module or on_endpoint(""))
        instances = [asdict(planner.place(instance)) for instance in INSTANCES]
    return {
        "model": settings.model_name,
        "parameters": footprint.parameters,
        "length": length,
        "instances": instances,
    }


def request_length(config: Any, settings: Settings, asked: int | None = None) -> int:
    limit = settings.max_model_len or position_limit(config.get_text_config(decoder=True))
    if asked and limit and asked > limit:
        raise SetupError(f"--length is {asked}, but the model's limit is {limit} tokens")
    return asked or min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH)


def show(plan: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.print(
        f"{plan['model']}: {plan['parameters'] / 1e9:.2f} billion parameters, requests of "
        f"{plan['length']} tokens"
    )
    rows = [next(alike) for _, alike in groupby(plan["instances"], _family_and_gpus)]
    console.print(_table(rows))
    console.print(
        "Larger sizes with the same GPUs hold the same. GiB/GPU is weights. KV tokens are per copy "
        "of the model; requests are at once, over all copies."
    )
    for note in _notes(rows):
        console.print(note, soft_wrap=True)


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table("instance", "GPUs", "fits", box=box.SIMPLE, pad_edge=False, padding=0)
    for heading in ("degree", "GiB/GPU", "KV tokens", "requests"):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(
            row["instance"],
            f"{row['gpus']} {row['gpu']}",
            f"yes, {row['backend']}" if row["fits"] else "no",
            str(row["degree"]) if row["fits"] else "",
            f"{row['weight_bytes_per_gpu'] / GIB:.1f}",
            f"{row['kv_tokens_per_copy']:,}",
            f"{row['concurrent_requests']:,}",
        )
    return table


def _notes(rows: list[dict[str, Any]]) -> list[str]:
    """The reason for each back end and for each "no", once, with the types that it is about."""
    types: dict[str, list[str]] = {}
    for row in sorted(rows, key=lambda row: not row["fits"]):
        choice = Choice(row["backend"], row["backend_reason"], row["advice"])
        note = str(choice) if row["fits"] else f"no, on {row['backend']}: {row['why_not']}"
        types.setdefault(note, []).append(row["instance"].removeprefix("ml."))
    return [
        f"{'Every type' if len(names) == len(rows) else ', '.join(names)}: {note}."
        for note, names in types.items()
    ]


def _family_and_gpus(row: dict[str, Any]) -> tuple[str, int]:
    return row["instance"].split(".")[1], row["gpus"]
