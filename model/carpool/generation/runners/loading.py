"""Loads a checkpoint into a runner, in this process or across ranks."""

from dataclasses import replace
from typing import Any

import torch

from carpool.checkpoints.checkpoint import Checkpoint
from carpool.checkpoints.faults import explained
from carpool.generation.architecture import attention_options, auto_class
from carpool.generation.parallel.degrees import choose_degree
from carpool.generation.parallel.group import RankGroup
from carpool.generation.runners.builder import Builder, FastPathFailed
from carpool.generation.runners.runner import Runner
from carpool.generation.runners.self_check import SelfCheck
from carpool.hardware import choose_device, choose_dtype
from carpool.settings import Settings


def load_runner(checkpoint: Checkpoint, settings: Settings, max_length: int) -> Runner:
    degree = choose_degree(checkpoint.config(), settings)
    while True:
        try:
            with explained(f"cannot run {settings.model_id}"):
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
