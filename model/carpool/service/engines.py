"""Starts the engine that a model's task calls for."""

from dataclasses import replace
from typing import Any

from carpool.engine import Engine
from carpool.errors import SetupError
from carpool.jobs.task_names import GENERATED_TEXT_KEYS
from carpool.models.checkpoint import Checkpoint
from carpool.settings import Settings
from carpool.tasks.engine import OnePassEngine
from carpool.tasks.registry import load_task, task_name


def load_engine(settings: Settings) -> tuple[Engine[Any], Settings]:
    """Returns the engine, and the settings with the task filled in."""
    checkpoint = Checkpoint.find(settings)
    settings = replace(settings, task=task_name(checkpoint, settings))
    if settings.task not in GENERATED_TEXT_KEYS:
        return OnePassEngine(load_task(checkpoint, settings), settings), settings
    from carpool.generation.engine import GenerationEngine

    if settings.shapes:
        raise SetupError(f"shapes is for models that answer in one pass, not for {settings.task}")
    return GenerationEngine(checkpoint, settings), settings
