"""Chooses the tensor-parallel degree for an instance type, or refuses a model that cannot fit."""

import re
from typing import Any, Literal

from carpool.distributed.degrees import highest_degree
from carpool.errors import SetupError
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool.models.checkpoint import Checkpoint
from carpool.models.load_errors import as_load_error
from carpool.platform.units import GIB
from carpool.settings import Settings
from carpool_deploy.planning.footprint import Footprint, parameter_count
from carpool_deploy.planning.instances import INSTANCES, Instance
from carpool_deploy.planning.plan import at_degree, place, request_length
from carpool_deploy.terminal import say

_GIB_PER_CORE = {"c": 2, "m": 4, "r": 8}
_CPU_TYPE = re.compile(r"ml\.([cmr])\d[a-z]*\.(\d*)(x?)large")
_UNSUPPORTED_TYPE = re.compile(r"ml\.(inf|trn|dl|[cmr]\dg)")
_WORKING_BYTES = 3 * GIB


def has_gpus(instance_type: str) -> bool:
    return instance_type.startswith(("ml.g", "ml.p"))


def choose_degree(
    settings: Settings, task: str, instance_type: str, stated: int | Literal["max"] | None
) -> int:
    if _UNSUPPORTED_TYPE.match(instance_type):
        raise SetupError(f"the LMI image is for x86 and NVIDIA GPUs, so not for {instance_type}")
    config = Checkpoint.find(settings, only_json=True).config()
    instance = next((each for each in INSTANCES if each.name == instance_type), None)
    with as_load_error(f"cannot size {settings.model_id}"):
        if instance and task in GENERATED_TEXT_KEYS:
            return _degree_on_gpus(Footprint(config, settings), instance, settings, stated)
        _check_whole_model(config, settings, instance_type, instance)
    return stated if isinstance(stated, int) and task in GENERATED_TEXT_KEYS else 1


def _degree_on_gpus(
    footprint: Footprint,
    instance: Instance,
    settings: Settings,
    stated: int | Literal["max"] | None,
) -> int:
    length = request_length(footprint.config, settings)
    highest, reason = min(
        highest_degree(footprint.config),
        (instance.gpus, f"{instance.name} has {instance.gpus} GPUs"),
    )
    degree = highest if stated == "max" else stated
    if degree and degree > highest:
        raise SetupError(f"tensor_parallel_degree={degree} is too high: {reason}")
    placed = (
        at_degree(footprint, instance, settings, length, degree)
        if degree
        else place(footprint, instance, settings, length)
    )
    if not placed.fits:
        fitting = [each for each in INSTANCES if place(footprint, each, settings, length).fits]
        smallest = min(fitting, key=lambda each: each.gpus * each.gpu_bytes, default=None)
        advice = f"it fits on {smallest.name}, and " if smallest else ""
        raise SetupError(
            f"{settings.model_name} does not fit on {instance.name} at degree {placed.degree}: its "
            f"weights take {placed.weight_bytes_per_gpu / GIB:.1f} of each GPU's "
            f"{instance.gpu_bytes / GIB:.1f} GiB; {advice}carpool plan lists every type"
        )
    say(
        f"{settings.model_name} on {instance.name}: degree {placed.degree}, room for "
        f"{placed.concurrent_requests} requests of {length} tokens"
    )
    return placed.degree


def _check_whole_model(
    config: Any, settings: Settings, instance_type: str, instance: Instance | None
) -> None:
    if instance:
        room = instance.gpu_bytes
    elif match := _CPU_TYPE.fullmatch(instance_type):
        family, multiple, is_xlarge = match.groups()
        cores = 4 * int(multiple or 1) if is_xlarge else 2
        room = cores * _GIB_PER_CORE[family] * GIB
    else:
        say(f"The memory of {instance_type} is unknown here, so the model's fit is unchecked.")
        return
    is_float32 = settings.dtype == "float32" or (settings.dtype == "auto" and not instance)
    weights = parameter_count(config, settings) * (4 if is_float32 else 2)
    if weights + _WORKING_BYTES > room:
        raise SetupError(
            f"{settings.model_name} does not fit on {instance_type}: it needs about "
            f"{(weights + _WORKING_BYTES) / GIB:.1f} of {room / GIB:.0f} GiB; choose a larger type"
        )
