"""Loads a checkpoint into a runner, in this process or across ranks."""

from dataclasses import replace
from typing import Any

import torch

from carpool.distributed.degrees import choose_degree
from carpool.distributed.group import RankGroup
from carpool.models.architecture import attention_options, auto_class
from carpool.models.checkpoint import Checkpoint
from carpool.models.load_errors import as_load_error
from carpool.platform.devices import choose_device, choose_dtype
from carpool.runner.base import Runner
from carpool.runner.builder import Builder, FastPathFailed
from carpool.runner.self_check import SelfCheck
from carpool.settings import Settings


def load_runner(checkpoint: Checkpoint, settings: Settings, max_length: int) -> Runner:
    degree = choose_degree(checkpoint.config(), settings)
    while True:
        try:
            with as_load_error(f"cannot run {settings.model_id}"):
                if degree > 1:
                    return RankGroup(checkpoint, settings, max_length, degree)
                return _local_builder(checkpoint, settings, max_length).build()
        except FastPathFailed as failed:
            off: dict[str, Any] = {str(failed): False}
            settings = replace(settings, **off)


def _local_builder(checkpoint: Checkpoint, settings: Settings, max_length: int) -> Builder:
    config, device = checkpoint.config(), choose_device(settings)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dtype = choose_dtype(settings, device, config)
    model = checkpoint.model(
        auto_class(config), dtype=dtype, device_map=device, **attention_options(config)
    )
    return Builder(model, SelfCheck(model, device, dtype), settings, max_length)
