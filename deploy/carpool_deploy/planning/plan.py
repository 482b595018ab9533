"""Chooses a tensor-parallel degree for each instance type, and says how many requests fit."""

from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from carpool.distributed.degrees import highest_degree
from carpool.errors import SetupError
from carpool.generation.profile import position_limit
from carpool.models.checkpoint import Checkpoint
from carpool.models.load_errors import as_load_error
from carpool.platform.devices import gpu_dtype
from carpool.platform.units import GIB, MIB
from carpool.runner import memory
from carpool.settings import Settings
from carpool_deploy.planning.footprint import Footprint
from carpool_deploy.planning.instances import INSTANCES, Instance

DEFAULT_LENGTH = 2048

_CUDA_CONTEXT_BYTES = 768 * MIB
# With room for this many requests, another copy of the model is worth more than a higher degree.
_ENOUGH_REQUESTS = 16


@dataclass(frozen=True)
class Placement:
    """How a model would be laid out on one instance type, and what it could then serve."""

    instance: str
    gpu: str
    gpus: int
    fits: bool
    dtype: str
    degree: int
    copies: int
    weight_bytes_per_gpu: int
    kv_tokens_per_copy: int
    concurrent_requests: int


def make_plan(settings: Settings, length: int | None) -> dict[str, Any]:
    config = Checkpoint.find(settings, only_json=True).config()
    length = request_length(config, settings, length)
    with as_load_error(f"cannot plan for {settings.model_id}"):
        footprint = Footprint(config, settings)
    return {
        "model": settings.model_name,
        "parameters": footprint.parameters,
        "length": length,
        "instances": [asdict(place(footprint, each, settings, length)) for each in INSTANCES],
    }


def request_length(config: Any, settings: Settings, asked: int | None = None) -> int:
    limit = settings.max_model_len or position_limit(config.get_text_config(decoder=True))
    if asked and limit and asked > limit:
        raise SetupError(f"--length is {asked}, but the model's limit is {limit} tokens")
    return asked or min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH)


def place(footprint: Footprint, instance: Instance, settings: Settings, length: int) -> Placement:
    highest = min(instance.gpus, highest_degree(footprint.config)[0])
    options = [
        at_degree(footprint, instance, settings, length, degree)
        for degree in range(1, highest + 1)
        if instance.gpus % degree == 0
    ]
    roomy = (each for each in options if each.kv_tokens_per_copy >= _ENOUGH_REQUESTS * length)
    return next(roomy, options[-1])


def at_degree(
    footprint: Footprint, instance: Instance, settings: Settings, length: int, degree: int
) -> Placement:
    dtype = gpu_dtype(settings, instance.has_bfloat16, footprint.config)
    limits = memory.PassLimits.of(settings, on_gpu=True, packed=True)
    weights = footprint.weight_bytes(dtype, degree)
    free = instance.gpu_bytes - _CUDA_CONTEXT_BYTES - weights
    spare = free - memory.margin(free, on_gpu=True) - footprint.pass_bytes(dtype, degree, limits)
    if settings.kv_cache_mb:
        spare = min(spare, int(settings.kv_cache_mb * MIB))
    tokens = max(0, spare) // footprint.kv_bytes_per_token(dtype, degree)
    copies = instance.gpus // degree
    return Placement(
        instance=instance.name,
        gpu=instance.gpu,
        gpus=instance.gpus,
        fits=tokens >= length,
        dtype=str(dtype).removeprefix("torch."),
        degree=degree,
        copies=copies,
        weight_bytes_per_gpu=weights,
        kv_tokens_per_copy=tokens,
        concurrent_requests=copies * min(limits.rows, tokens // length),
    )


def show(plan: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.print(
        f"{plan['model']}: {plan['parameters'] / 1e9:.2f} billion parameters, requests of "
        f"{plan['length']} tokens"
    )
    table = Table("instance", "GPUs", "fits", box=box.SIMPLE, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ("degree", "GiB/GPU", "KV tokens", "requests"):
        table.add_column(heading, justify="right")
    for _, alike in groupby(plan["instances"], _family_and_gpus):
        row = next(alike)
        table.add_row(
            row["instance"],
            f"{row['gpus']} {row['gpu']}",
            "yes" if row["fits"] else "no",
            str(row["degree"]) if row["fits"] else "",
            f"{row['weight_bytes_per_gpu'] / GIB:.1f}",
            f"{row['kv_tokens_per_copy']:,}",
            f"{row['concurrent_requests']:,}",
        )
    console.print(table)
    console.print(
        "Larger sizes with the same GPUs hold the same. GiB/GPU is weights. KV tokens are per copy "
        "of the model; requests are at once, over all copies."
    )


def _family_and_gpus(row: dict[str, Any]) -> tuple[str, int]:
    return row["instance"].split(".")[1], row["gpus"]
