"""Times Carpool and transformers on the same work, in turns, in one process."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from transformers import AutoModelForCausalLM

from carpool.errors import SetupError
from carpool.models.checkpoint import Checkpoint
from carpool.platform.devices import choose_device, choose_dtype
from carpool.settings import Settings
from carpool_deploy.bench import baselines
from carpool_deploy.bench.report import Figures
from carpool_deploy.bench.timing import bench_settings, carpool_contender, load, precision_of, timed
from carpool_deploy.bench.workloads import WARM_UP, WORKLOADS, Contender, Workload

# A run this long is steady enough by itself, and three would take minutes.
_REPEAT_BELOW_SECONDS = 25

Opener = Callable[[], AbstractContextManager[Contender]]


def ready(contender: Contender) -> Opener:
    """Wraps a contender that needs no setting up between turns."""
    return lambda: nullcontext(contender)


def measure(
    overrides: dict[str, object], workloads: list[Workload], runs: int, with_baselines: bool
) -> Figures:
    settings = bench_settings(overrides)
    checkpoint = Checkpoint.find(settings)
    config = checkpoint.config()
    if config.is_encoder_decoder:
        raise SetupError("the workloads are for decoder-only models; choose another --model")
    vocabulary = config.get_text_config().vocab_size
    with load(settings) as model:
        ours = carpool_contender(model)
        contenders: dict[str, Opener] = {"carpool": ready(ours)}
        precision = {"carpool": precision_of(settings, config)}
        if with_baselines:
            dtype = choose_dtype(settings, choose_device(settings), config)
            precision["transformers"] = str(dtype).removeprefix("torch.")
            contenders |= _baselines(checkpoint, settings)
        figures: Figures = {
            "model": settings.model_name,
            "precision": precision,
            "workloads": {w.name: compare(contenders, w, runs, vocabulary) for w in workloads},
        }
        if WORKLOADS["single"] in workloads:
            figures["three_prompts_vs_one"] = time_ratio(ours, 3, runs, vocabulary)
    return figures


def compare(
    contenders: dict[str, Opener], workload: Workload, runs: int, vocabulary: int
) -> dict[str, float]:
    """The rates, and Carpool's ratio to each of the others."""
    rates = median_rates(contenders, workload, runs, vocabulary)
    ratios = {f"vs_{name}": rates["carpool"] / rates[name] for name in rates if name != "carpool"}
    return rates | ratios


def median_rates(
    contenders: dict[str, Opener], workload: Workload, runs: int, vocabulary: int
) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, opener in contenders.items():
            if max(seconds[name], default=0) > _REPEAT_BELOW_SECONDS:
                continue
            with opener() as contender:
                contender(WARM_UP.items(vocabulary))
                seconds[name].append(timed(name, contender, workload, vocabulary))
    return {name: workload.output_tokens / statistics.median(seconds[name]) for name in seconds}


def time_ratio(contender: Contender, prompts: int, runs: int, vocabulary: int) -> float:
    """How much longer several prompts take than one."""
    one = WORKLOADS["single"]
    several = Workload("several", one.shapes * prompts)
    return statistics.median(
        timed("carpool", contender, several, vocabulary)
        / timed("carpool", contender, one, vocabulary)
        for _ in range(runs)
    )


def _baselines(checkpoint: Checkpoint, settings: Settings) -> dict[str, Opener]:
    device = choose_device(settings)
    dtype = choose_dtype(settings, device, checkpoint.config())
    # There are two copies, because continuous batching changes its model's attention.
    plain = checkpoint.model(AutoModelForCausalLM, dtype=dtype, device_map=device)
    paged = checkpoint.model(AutoModelForCausalLM, dtype=dtype, device_map=device)
    return {
        "padded": ready(baselines.padded_call(plain)),
        "continuous": lambda: baselines.continuous_batching(paged),
    }
