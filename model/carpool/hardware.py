"""Chooses the device and the precision."""

from typing import Any

import torch

from carpool.errors import SetupError
from carpool.settings import Settings


def choose_device(settings: Settings, rank: int = 0) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise SetupError("device=cuda, but torch sees no GPU; check the driver, or set device=cpu")
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", rank) if on_gpu else torch.device("cpu")


def choose_dtype(settings: Settings, device: torch.device, config: Any) -> torch.dtype:
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if device.type == "cpu":  # Exact answers, and no CPU is slow at it.
        return torch.float32
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    overflows_in_float16 = "t5" in config.model_type or config.model_type.startswith("gemma")
    return torch.float32 if overflows_in_float16 else torch.float16


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory", "bad_alloc")
    )
