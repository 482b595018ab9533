"""Checks options against vLLM's own list, and reads them with its own parser."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from vllm import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from carpool.backends.vllm.messages import Launch
from carpool.backends.vllm.options import Options, engine_options
from carpool.errors import SetupError, as_setup_error, quote
from carpool.platform import resources
from carpool.platform.units import GIB
from carpool.settings import Settings

_MOST_CPU_KV_BYTES = 4 * GIB


def engine_arguments(launch: Launch, warn: Callable[[str], None]) -> Any:
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))
    names = {field.name for field in fields(AsyncEngineArgs)}
    actions = {action.dest: action for action in parser._actions if action.dest in names}
    options = engine_options(launch, actions.keys(), warn)
    _check_device(launch.settings)
    if current_platform.is_cpu():
        options = _set_up_cpu(launch.settings, options)
    return AsyncEngineArgs.from_cli_args(_parse(parser, actions, options))


def _parse(parser: Any, actions: Mapping[str, Any], options: Options) -> Any:
    parsed = parser.parse_args([])
    for name, value in options.items():
        action = actions[name]
        text = value if isinstance(value, str) else json.dumps(value)
        with as_setup_error(f"vLLM's option {name} cannot be {quote(text)}"):
            if action.nargs == 0:
                if text.lower() not in ("true", "false"):
                    raise ValueError("it should be true or false")
                setattr(parsed, name, text.lower() == "true")
            else:
                words = _as_list(text) if action.nargs in ("+", "*") else [text]
                alone = parser.parse_args([action.option_strings[0], *words])
                setattr(parsed, name, getattr(alone, name))
    return parsed


def _as_list(text: str) -> list[str]:
    items = json.loads(text) if text.startswith("[") else text.replace(",", " ").split()
    return [str(item) for item in items]


def _check_device(settings: Settings) -> None:
    built_for = current_platform.device_type
    if not built_for:
        raise SetupError("this build of vLLM has found no device that it can use; check the driver")
    if settings.device != "auto" and not settings.device.startswith(built_for):
        raise SetupError(f"device is {settings.device}, but this vLLM is built for {built_for}")
    if settings.batch_invariant and current_platform.is_cpu():
        raise SetupError("batch_invariant needs a GPU on the vllm back end; this vLLM is for CPUs")


def _set_up_cpu(settings: Settings, options: Options) -> Options:
    """By itself, vLLM would leave a core idle and ask for nearly all of the machine's memory."""
    ranks = int(settings.tensor_parallel_degree) * settings.pipeline_parallel_degree
    if os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
        # A lone rank then runs in the engine core, which would otherwise spin while it waits.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["OMP_NUM_THREADS"] = str((settings.threads or resources.cores()) // ranks or 1)
    # Without this, its CPU sampler ignores a seed whenever an unseeded row shares the pass.
    defaults: Options = {"use_fp64_gumbel": True}
    if "gpu_memory_utilization" not in options:
        spare = min(_MOST_CPU_KV_BYTES, resources.free_memory() // 4)
        defaults["kv_cache_memory_bytes"] = spare // ranks
    return defaults | options
