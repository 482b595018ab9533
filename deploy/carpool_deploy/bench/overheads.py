"""The costs around the model's own passes: sampling, scheduling, a long queue and starting."""

import random
import statistics
import subprocess
import sys
import time
import timeit
from collections import defaultdict
from functools import partial
from typing import Any

from carpool.api import Model
from carpool.errors import SetupError
from carpool.scheduler.block_pool import BlockPool
from carpool.scheduler.packed import PackedScheduler
from carpool.scheduler.sequence import Row, Sequence
from carpool.service.service import Service
from carpool.settings import Settings
from carpool_deploy.bench.report import Figures
from carpool_deploy.bench.timing import bench_settings, carpool_contender, timed
from carpool_deploy.bench.workloads import DEFAULT_VOCABULARY, WARM_UP, WORKLOADS

_ROWS = 32
_PROMPT = "The capital of France is"
_PLAIN_SCRIPT = """
import sys, transformers as t
tokenizer = t.AutoTokenizer.from_pretrained(sys.argv[1])
model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=8)
print(tokenizer.decode(ids[0]))
"""


def measure(overrides: dict[str, object], runs: int) -> Figures:
    settings = bench_settings(overrides)
    rows = {
        **_around_the_model(settings, runs),
        "planning with 10,000 waiting, against 10": _planning(10_000) / _planning(10),
        "start to first answer, against transformers": _start(settings, runs),
    }
    ratios = {name: {"ratio": ratio} for name, ratio in rows.items()}
    return {"model": settings.model_name, "measure": "overheads", "workloads": ratios}


def varied_sampling(row: int) -> dict[str, object]:
    """Its own temperature and seed for each row, and each filter on some of them."""
    chance = random.Random(row)
    filters = {
        "top_k": chance.choice([0, 10, 40, 200]),
        "top_p": chance.uniform(0.8, 0.99),
        "min_p": chance.uniform(0.01, 0.1),
        "typical_p": chance.uniform(0.8, 0.99),
        "repetition_penalty": chance.uniform(1.05, 1.3),
        "frequency_penalty": chance.uniform(0.1, 1),
    }
    chosen = dict(chance.sample(sorted(filters.items()), k=3))
    return {"do_sample": True, "seed": row, "temperature": chance.uniform(0.5, 1.3), **chosen}


def _around_the_model(settings: Settings, runs: int) -> dict[str, float]:
    service: Any = Service.load(settings)
    with Model(service) as model:
        if not (network := getattr(getattr(service.engine, "runner", None), "model", None)):
            raise SetupError("--overheads needs a model that generates, at degree 1")
        passes: list[tuple[float, float]] = []
        network.logits = partial(_clocked, network.logits, passes)
        greedy = carpool_contender(model)
        sampled = {
            "32 sampling settings": carpool_contender(model, varied_sampling),
            "the same with top_k=0": carpool_contender(model, _over_the_whole_vocabulary),
        }
        run = partial(timed, workload=WORKLOADS["uniform"], vocabulary=DEFAULT_VOCABULARY)
        figures: dict[str, list[float]] = defaultdict(list)
        greedy(WARM_UP.items())
        for _ in range(runs):
            passes.clear()
            seconds = run("greedy", greedy)
            decoding = passes[4:-4]  # In these passes every row is running.
            within = sum(end - start for start, end in decoding[:-1])
            outside = 1 - within / (decoding[-1][0] - decoding[0][0])
            figures["share of a 32-row step outside the model"].append(outside)
            for name, contender in sampled.items():
                figures[f"{name}, rate against greedy"].append(seconds / run(name, contender))
    return {name: statistics.median(values) for name, values in figures.items()}


def _over_the_whole_vocabulary(row: int) -> dict[str, object]:
    return varied_sampling(row) | {"top_k": 0}


def _clocked(logits: Any, passes: list[tuple[float, float]], plan: Any) -> Any:
    started = time.perf_counter()
    result = logits(plan)
    if result.is_cuda:
        result.sum().item()
    passes.append((started, time.perf_counter()))
    return result


def _planning(waiting: int) -> float:
    """The time to plan a full batch while this many other requests wait."""
    scheduler = PackedScheduler(BlockPool(4096, 4096, True), _ROWS, 512)
    for request_id in range(_ROWS + waiting):
        scheduler.add(Sequence(request_id, [Row(random.choices(range(999), k=8))], 64))
    return min(timeit.repeat(scheduler.schedule, number=100, repeat=20))


def _start(settings: Settings, runs: int) -> float:
    def seconds(*arguments: str) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - started

    flags = [f"--set={key}={value}" for key, value in settings.changed().items()]
    return statistics.median(
        seconds("-m", "carpool_deploy", "generate", _PROMPT, "--max-new-tokens=8", *flags)
        / seconds("-c", _PLAIN_SCRIPT, settings.model_id, _PROMPT)
        for _ in range(runs)
    )
