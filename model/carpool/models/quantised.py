"""Checkpoints that were saved quantised. transformers loads them, given the right package."""

from collections.abc import Iterator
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


def description(config: Any) -> dict[str, Any]:
    """The config's `quantization_config`, which is empty for a model that is not quantised."""
    described = getattr(config, "quantization_config", None) or {}
    return dict(described if isinstance(described, dict) else described.to_dict())


def method(config: Any) -> str | None:
    if not (described := description(config)):
        return None
    name = described.get("quant_method", "bitsandbytes")  # Its early checkpoints do not say.
    return str(getattr(name, "value", name))


@contextmanager
def as_quantisation_error(config: Any, settings: Settings) -> Iterator[None]:
    name = method(config)
    if name:
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

        # transformers would only warn, and then read the weights as if they were plain.
        if not any(known.startswith(name) for known in AUTO_QUANTIZER_MAPPING):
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
