"""Times Carpool and transformers on the same work, in turns, in one process."""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from transformers import AutoModelForCausalLM

from carpool.api import Model
from carpool.checkpoints.checkpoint import Checkpoint
from carpool.errors import CarpoolError, SetupError
from carpool.hardware import choose_device, choose_dtype
from carpool.service import Service
from carpool.settings import Settings, resolve
from carpool_deploy.bench import baselines
from carpool_deploy.bench.baselines import Contender
from carpool_deploy.bench.report import Figures
from carpool_deploy.bench.workloads import WARM_UP, WORKLOADS, Item, Workload

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A run this long is steady enough by itself, and three would take minutes.
_REPEAT_BELOW_SECONDS = 25

Opener = Callable[[], AbstractContextManager[Contender]]


def measure(
    overrides: dict[str, object], workloads: list[Workload], runs: int, with_baselines: bool
) -> Figures:
    settings = resolve(overrides, {"model_id": DEFAULT_MODEL})
    checkpoint = Checkpoint.find(settings)
    config = checkpoint.config()
    if config.is_encoder_decoder:
        raise SetupError("the workloads are for decoder-only models; choose another --model")
    vocabulary = config.get_text_config().vocab_size
    with Model(Service.load(settings)) as model:
        ours = carpool_contender(model)
        contenders: dict[str, Opener] = {"carpool": lambda: nullcontext(ours)}
        if with_baselines:
            contenders |= _baselines(checkpoint, settings)
        figures: Figures = {
            "model": settings.model_name,
            "workloads": {w.name: compare(contenders, w, runs, vocabulary) for w in workloads},
        }
        if WORKLOADS["single"] in workloads:
            figures["three_prompts_vs_one"] = time_ratio(ours, 3, runs, vocabulary)
    return figures


def carpool_contender(model: Model) -> Contender:
    def run(items: list[Item]) -> int:
        results = model.generate(
            [item.prompt for item in items],
            [{"max_new_tokens": item.new_tokens} for item in items],
            do_sample=False,
            ignore_eos=True,
            details=True,
        )
        answers = [result[0] if isinstance(result, list) else result for result in results]
        for answer in answers:
            if "error" in answer:
                raise SetupError(f"the workload does not suit this model: {answer['error']}")
        return sum(answer["details"]["generated_tokens"] for answer in answers)

    return run


def compare(
    contenders: dict[str, Opener], workload: Workload, runs: int, vocabulary: int
) -> dict[str, float]:
    """Median output tokens per second, and Carpool's ratio to each of the others."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, opener in contenders.items():
            if max(seconds[name], default=0) > _REPEAT_BELOW_SECONDS:
                continue
            with opener() as contender:
                contender(WARM_UP.items(vocabulary))
                seconds[name].append(_time(contender, workload, vocabulary))
            print(f"{workload.name}, {name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    rates = {name: workload.output_tokens / statistics.median(seconds[name]) for name in seconds}
    ratios = {f"vs_{name}": rates["carpool"] / rates[name] for name in rates if name != "carpool"}
    return rates | ratios


def time_ratio(contender: Contender, prompts: int, runs: int, vocabulary: int) -> float:
    """How much longer several prompts take than one."""
    one = WORKLOADS["single"]
    several = Workload("several", one.shapes * prompts)
    return statistics.median(
        _time(contender, several, vocabulary) / _time(contender, one, vocabulary)
        for _ in range(runs)
    )


def _baselines(checkpoint: Checkpoint, settings: Settings) -> dict[str, Opener]:
    device = choose_device(settings)
    dtype = choose_dtype(settings, device, checkpoint.config())
    # Two copies, because continuous batching changes its model's attention.
    plain, paged = (
        checkpoint.model(AutoModelForCausalLM, dtype=dtype, device_map=device) for _ in range(2)
    )
    return {
        "padded": lambda: nullcontext(baselines.padded_call(plain)),
        "continuous": lambda: baselines.continuous_batching(paged),
    }


def _time(contender: Contender, workload: Workload, vocabulary: int) -> float:
    items = workload.items(vocabulary)
    started = time.perf_counter()
    generated = contender(items)
    seconds = time.perf_counter() - started
    if generated != workload.output_tokens:
        raise CarpoolError(f"{workload.name}: got {generated} of {workload.output_tokens} tokens")
    return seconds
