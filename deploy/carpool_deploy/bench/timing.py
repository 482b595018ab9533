"""What the generation benchmarks share: loading Carpool, and timing one run."""

import sys
import time
from collections.abc import Callable
from typing import Any

from carpool.api import Model
from carpool.errors import CarpoolError, SetupError
from carpool.layers.linear_methods import rounding
from carpool.platform.devices import choose_device, choose_dtype
from carpool.service.service import Service
from carpool.settings import Settings, resolve
from carpool_deploy.bench.workloads import Contender, Item, Workload

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def bench_settings(overrides: dict[str, object]) -> Settings:
    """Speculation is off, since random prompts make a model loop, which would flatter it."""
    return resolve(overrides, {"model_id": DEFAULT_MODEL, "speculation": False})


def load(settings: Settings) -> Model:
    return Model(Service.load(settings))


def precision_of(settings: Settings, config: Any) -> str:
    """The type in which Carpool multiplies by the weights, such as `float32` or `int16`."""
    device = choose_device(settings)
    dtype = rounding(settings, device, generates=True) or choose_dtype(settings, device, config)
    return str(dtype).removeprefix("torch.")


def carpool_contender(
    model: Model, sampling: Callable[[int], dict[str, object]] = lambda _: {"do_sample": False}
) -> Contender:
    def run(items: list[Item]) -> int:
        results = model.generate(
            [item.prompt for item in items],
            [{"max_new_tokens": item.new_tokens, **sampling(n)} for n, item in enumerate(items)],
            ignore_eos=True,
            details=True,
        )
        answers = [result[0] if isinstance(result, list) else result for result in results]
        for answer in answers:
            if "error" in answer:
                raise SetupError(f"the workload does not suit this model: {answer['error']}")
        return sum(answer["details"]["generated_tokens"] for answer in answers)

    return run


def timed(
    name: str,
    contender: Contender,
    workload: Workload,
    vocabulary: int,
    warm_with: Callable[[list[Item]], object] | None = None,
) -> float:
    """The seconds of one run. `warm_with` caches a warmed prefix, if the contender should not."""
    items = workload.items(vocabulary)
    if workload.is_warmed:
        warm = warm_with or contender
        warm([Item(item.prompt[: workload.shared_prefix + 2], 1) for item in items[:2]])
    started = time.perf_counter()
    generated = contender(items)
    seconds = time.perf_counter() - started
    if generated != workload.output_tokens:
        raise CarpoolError(f"{name} made {generated} of {workload.output_tokens} tokens")
    print(f"{workload.name}, {name}: {seconds:.2f} s", file=sys.stderr)
    return seconds
