"""Chooses the device and the precision, copies to the device, and reads its errors."""

import os
import time
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch

from carpool.errors import Fault, SetupError
from carpool.settings import Settings


def choose_device(settings: Settings, rank: int = 0) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(settings.device.partition(":")[2] or 0) + rank
    if index >= torch.cuda.device_count():
        raise SetupError(
            f"device={settings.device} needs GPU {index}, but torch sees "
            f"{torch.cuda.device_count()} GPUs; check the driver, or set device=cpu"
        )
    return torch.device("cuda", index)


def choose_dtype(settings: Settings, device: torch.device, config: Any) -> torch.dtype:
    if device.type == "cpu" and settings.dtype == "auto":  # It is exact, and no CPU is slow at it.
        return torch.float32
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return gpu_dtype(settings, has_bfloat16, config)


def gpu_dtype(settings: Settings, has_bfloat16: bool, config: Any) -> torch.dtype:
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if has_bfloat16:
        return torch.bfloat16
    overflows_in_float16 = "t5" in config.model_type or config.model_type.startswith("gemma")
    return torch.float32 if overflows_in_float16 else torch.float16


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copies values to the device without waiting for the work that is queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def using(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the calling thread's current GPU, and any thread may run a pass."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class DeviceTimer:
    """Times the work that is queued on the current device between its creation and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._end = self._mark()

    def stop(self) -> None:
        self._end = self._mark()

    def wait(self) -> float:
        """Waits for that work alone, and returns its seconds."""
        if not self._on_gpu:
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def is_asynchronous(device: torch.device) -> bool:
    """Whether passes are launched ahead. The interpreter takes a GPU's path here too."""
    return device.type == "cuda" or has_triton(device)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory", "bad_alloc")
    )


def has_triton(device: torch.device) -> bool:
    """Triton's interpreter runs this whole path on a CPU, slowly, for testing."""
    can_run = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return can_run and find_spec("triton") is not None


def device_fault(on_gpu: bool) -> Fault | None:
    """Asks after an error. Some CUDA errors fail every later call until the process ends."""
    if on_gpu:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return Fault("the GPU has failed; see the server's log", is_final=True)
    return None
