"""Checkpoints that were saved quantised. transformers loads them, given the right package."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from carpool.errors import SetupError
from carpool.settings import Settings

_NEEDS = {
    "awq": "pip install gptqmodel",
    "bitsandbytes": "pip install bitsandbytes",
    "compressed-tensors": "pip install compressed-tensors",
    "fbgemm_fp8": "pip install fbgemm-gpu, on a GPU of compute capability 9.0 or later",
    "fp8": "pip install kernels, on a GPU of compute capability 8.9 or later",
    "gptq": "pip install gptqmodel optimum",
}
_MODULES = {
    "awq": ["gptqmodel"],
    "bitsandbytes": ["bitsandbytes"],
    "compressed-tensors": ["compressed_tensors"],
    "fbgemm_fp8": ["fbgemm_gpu"],
    "gptq": ["gptqmodel", "optimum"],
}
FP8_CAPABILITY = (8, 9)


def description(config: Any) -> dict[str, Any]:
    """The config's `quantization_config`, which is empty for a model that is not quantised."""
    described = getattr(config, "quantization_config", None) or {}
    return dict(described if isinstance(described, dict) else described.to_dict())


def method(config: Any) -> str | None:
    if not (described := description(config)):
        return None
    name = described.get("quant_method", "bitsandbytes")  # Its early checkpoints do not say.
    return str(getattr(name, "value", name))


def weight_scheme(config: Any) -> dict[str, Any]:
    """How the weights are stored. compressed-tensors nests this, and the others do not."""
    described = description(config)
    groups = described.get("config_groups") or {"": {"weights": described}}
    return dict(next(iter(groups.values())).get("weights") or {})


def group_size(config: Any) -> int:
    """How many weights of a row share a scale, or 1 if a row can be split anywhere."""
    scheme = weight_scheme(config)
    block = scheme.get("weight_block_size") or scheme.get("block_structure") or [1]
    return max(int(scheme.get("group_size") or block[-1]), 1)


def loading_obstacle(
    config: Any, has_module: Callable[[str], bool], capability: tuple[int, int] | None
) -> str | None:
    """Why transformers could not load these weights on such a machine."""
    if not (name := method(config)):
        return None
    if not _is_known(name):
        return f"transformers cannot load weights quantised with {name}"
    # On older GPUs and on CPUs, transformers widens FP8 weights, which needs no kernel.
    runs_fp8 = name == "fp8" and capability and capability >= FP8_CAPABILITY
    for module in ["kernels"] if runs_fp8 else _MODULES.get(name, []):
        if not has_module(module):
            return f"transformers needs {module} for weights quantised with {name}"
    return None


def _is_known(name: str) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    return any(known.startswith(name) for known in AUTO_QUANTIZER_MAPPING)


@contextmanager
def as_quantisation_error(config: Any, settings: Settings) -> Iterator[None]:
    name = method(config)
    # transformers would only warn, and then read the weights as if they were plain.
    if name and not _is_known(name):
        raise SetupError(
            f"{settings.model_id} is quantised with {name}, which transformers cannot load; "
            "use another checkpoint"
        )
    try:
        yield
    except SetupError as error:
        if not name:
            raise
        fix = _NEEDS.get(name, "install the package that transformers names")
        raise SetupError(f"the model is quantised with {name} ({fix}); {error}") from error
