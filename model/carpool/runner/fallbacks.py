"""Turns off a speed-up that cannot run, and loads the model again without it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from carpool.errors import NotApplicable, SetupError, first_line
from carpool.settings import Settings

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")


class SpeedupFailed(SetupError):
    """A speed-up that cannot be used. It may have left the model half changed."""

    setting = ""
    is_fault = True
    """It is false for a speed-up that merely does not suit the model."""


@contextmanager
def trying(setting: str, is_required: bool = False) -> Iterator[None]:
    """Surrounds the code that applies and checks what this setting asks for."""
    try:
        yield
    except Exception as error:
        if is_required or setting == "quantize":  # That one changes answers and memory.
            raise SetupError(f"{setting} cannot be honoured: {first_line(error)}") from error
        failure = SpeedupFailed(f"{setting} cannot be used")
        failure.setting = setting
        failure.is_fault = not isinstance(error, NotApplicable)
        if failure.is_fault:
            log.warning("Running without %s, which failed its self-check: %r", setting, error)
        else:
            log.info("Running without %s: %s", setting, error)
        raise failure from None


def load_with_fallbacks(
    load: Callable[[Settings], Loaded], settings: Settings
) -> tuple[Loaded, list[str]]:
    """Returns what `load` made, and the settings whose speed-ups failed on the way."""
    fallbacks: list[str] = []
    while True:
        try:
            return load(settings), fallbacks
        except SpeedupFailed as failure:
            turned_off: dict[str, Any] = {failure.setting: False}
            settings = replace(settings, **turned_off)
            if failure.is_fault:
                fallbacks.append(failure.setting)
