"""Decides how much of the free memory holds keys and values."""

from typing import Any

import torch

from carpool import machine
from carpool.batching.blocks import BLOCK_SIZE
from carpool.errors import SetupError
from carpool.settings import Settings

# On a CPU, pages are taken as they are used; old prefixes alone may keep this much in use.
_CPU_RESIDENT_BYTES = 512 * machine.MIB


def kv_tokens(bytes_per_token: int, device: torch.device, settings: Settings) -> tuple[int, int]:
    """The tokens that fit, and how many of them the prefix cache may keep resident."""
    if settings.kv_cache_mb:
        budget = resident = int(settings.kv_cache_mb * machine.MIB)
    elif device.type == "cuda":
        budget = resident = int(torch.cuda.mem_get_info(device)[0] * 0.8)
    else:
        budget, resident = machine.free_memory() // 2, _CPU_RESIDENT_BYTES
    tokens = budget // bytes_per_token // BLOCK_SIZE * BLOCK_SIZE
    if not tokens:
        raise SetupError(
            f"{budget / machine.MIB:.3g} MiB of KV memory cannot hold {BLOCK_SIZE} tokens of "
            f"{bytes_per_token} bytes; raise kv_cache_mb, or use a smaller model or dtype"
        )
    return tokens, min(tokens, resident // bytes_per_token)


def estimated_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """For a model that keeps its own cache, whose tensors Carpool never sees."""
    config = config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * config.num_hidden_layers * kv_heads * head_size * dtype.itemsize)
