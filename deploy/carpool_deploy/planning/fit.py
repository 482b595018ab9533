"""Chooses the back end and the degree for an instance type, or refuses a model that cannot fit."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from carpool.backends.choice import Choice, Machine, choose_backend
from carpool.errors import SetupError
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool.models.checkpoint import Checkpoint, is_unknown_to_transformers
from carpool.models.load_errors import as_load_error
from carpool.platform.units import GIB
from carpool.settings import Settings
from carpool_deploy.planning.footprint import Footprint, parameter_count
from carpool_deploy.planning.instances import INSTANCES, Instance
from carpool_deploy.planning.placement import Placement, Planner, StatedDegree
from carpool_deploy.planning.plan import request_length
from carpool_deploy.terminal import say

_GIB_PER_CORE = {"c": 2, "m": 4, "r": 8}
_CPU_TYPE = re.compile(r"ml\.([cmr])\d[a-z]*\.(\d*)(x?)large")
_UNSUPPORTED_TYPE = re.compile(r"ml\.(inf|trn|dl|[cmr]\dg)")
_WORKING_BYTES = 3 * GIB
_RECENT_CAPABILITY = (9, 0)


def has_gpus(instance_type: str) -> bool:
    return instance_type.startswith(("ml.g", "ml.p"))


def fit(
    settings: Settings,
    task: str,
    instance_type: str,
    stated: StatedDegree,
    has_module: Callable[[str], bool],
) -> Settings:
    """Returns the settings with the degree, and with the back end if that is vLLM."""
    if _UNSUPPORTED_TYPE.match(instance_type):
        raise SetupError(f"the LMI image is for x86 and NVIDIA GPUs, so not for {instance_type}")
    checkpoint = Checkpoint.find(settings, only_json=True)
    config = checkpoint.config()
    instance = next((each for each in INSTANCES if each.name == instance_type), None)
    generates = task in GENERATED_TEXT_KEYS
    degree = stated if isinstance(stated, int) and generates else 1
    asked = replace(settings, task=task, tensor_parallel_degree=degree)
    with as_load_error(f"cannot size {settings.model_id}"):
        if instance and generates and not is_unknown_to_transformers(config):
            footprint = Footprint(config, asked, bool(checkpoint.adapter))
            placed = _place_on_gpus(footprint, asked, instance, stated, has_module)
            choice, degree = placed.choice, placed.degree
        else:
            choice = _choose_unplaced(config, asked, instance_type, has_module)
            _check_whole_model(config, settings, instance_type, instance)
    say(f"Using {choice}")
    backend = "vllm" if choice.backend == "vllm" else settings.backend
    return replace(settings, backend=backend, tensor_parallel_degree=degree)


def _place_on_gpus(
    footprint: Footprint,
    settings: Settings,
    instance: Instance,
    stated: StatedDegree,
    has_module: Callable[[str], bool],
) -> Placement:
    length = request_length(footprint.config, settings)
    planner = Planner(footprint, settings, length, has_module)
    placed = planner.place(instance, stated)
    if not placed.fits:
        fitting = [each for each in INSTANCES if planner.place(each).fits]
        smallest = min(fitting, key=lambda each: each.gpus * each.gpu_bytes, default=None)
        advice = f"it fits on {smallest.name}, and " if smallest else ""
        raise SetupError(
            f"{settings.model_name} does not fit on {instance.name} with back end "
            f"{placed.backend}: {placed.why_not}; {advice}carpool plan lists every type"
        )
    say(
        f"{settings.model_name} on {instance.name}: degree {placed.degree}, room for "
        f"{placed.concurrent_requests} requests of {length} tokens"
    )
    return placed


def _choose_unplaced(
    config: Any, settings: Settings, instance_type: str, has_module: Callable[[str], bool]
) -> Choice:
    """A GPU that is not listed is taken to be a recent one."""
    capability = _RECENT_CAPABILITY if has_gpus(instance_type) else None
    choice = choose_backend(config, settings, Machine(has_module, capability))
    if choice.backend == "vllm" and not capability:
        raise SetupError(
            f"the image's vLLM needs a GPU, and {instance_type} has none; it was chosen because "
            f"{choice.reason}"
        )
    return choice


def _check_whole_model(
    config: Any, settings: Settings, instance_type: str, instance: Instance | None
) -> None:
    if is_unknown_to_transformers(config):
        say(f"transformers cannot build {settings.model_name}, so its fit is unchecked.")
        return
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
