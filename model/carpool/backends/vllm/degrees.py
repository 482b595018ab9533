"""Which tensor-parallel degrees vLLM can take for a model."""

from typing import Any

from carpool.models import quantised
from carpool.models.architecture import kv_heads


def degree_problem(config: Any, degree: int) -> str | None:
    """Unlike DeepSpeed, vLLM splits evenly, and copies a KV head to several ranks if it must."""
    text = config.get_text_config(decoder=True)
    heads, shared_heads = getattr(text, "num_attention_heads", degree), kv_heads(config)
    if heads % degree:
        return f"vLLM cannot split {heads} attention heads over {degree} GPUs"
    if shared_heads % degree and degree % shared_heads:
        return f"vLLM cannot split {shared_heads} KV heads over {degree} GPUs"
    width = getattr(text, "intermediate_size", None)
    group_size = quantised.group_size(config)
    is_dense = not hasattr(text, "moe_intermediate_size")
    if degree > 1 and is_dense and type(width) is int and width // degree % group_size:
        return f"at degree {degree}, vLLM would cut through quantisation groups of {group_size}"
    return None


def working_degrees(config: Any, gpus: int) -> list[int]:
    return [degree for degree in range(1, max(1, gpus) + 1) if not degree_problem(config, degree)]
