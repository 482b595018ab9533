"""What the kernels need to know of the GPU that they run on."""

from functools import cache

import torch

_INTERPRETED_MULTIPROCESSORS = 1


@cache
def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton uses none for float32, or below sm_80. Large tiles then spill their registers."""
    is_recent = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and dtype.itemsize == 2


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
