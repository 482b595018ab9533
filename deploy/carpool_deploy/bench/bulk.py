"""Shows that `carpool run` keeps up with the engine, in memory that does not grow with the rows."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import psutil
from PIL import Image

from carpool.api import Model
from carpool.errors import SetupError
from carpool.jobs.task_names import takes_images
from carpool.platform.units import MIB
from carpool.service.service import Service
from carpool.settings import resolve
from carpool_deploy.bench.classification import DEFAULT_MODEL
from carpool_deploy.bench.report import Figures
from carpool_deploy.bulk import job
from carpool_deploy.bulk.dataset import Dataset, ReadOptions
from carpool_deploy.bulk.runners import Answers, answer_with

_TEXTS, _IMAGES = 1000, 200
_IMAGE_SIDE = 592  # This makes a bitmap of one MiB.
_SAMPLE_SECONDS = 0.02
_WORDS = ("good", "film", "slow", "the", "never", "quite", "story", "and", "dull", "bright")


def measure(overrides: dict[str, object], runs: int) -> Figures:
    # The same inputs are run several times, and must not be found in a cache.
    settings = resolve(overrides, {"model_id": DEFAULT_MODEL, "prefix_caching": False})
    with tempfile.TemporaryDirectory() as scratch:
        with Model(Service.load(settings)) as model:
            is_images = takes_images(model.task)
            rows = _IMAGES if is_images else _TEXTS
            write = _write_images if is_images else _write_texts
            inputs = {n: write(Path(scratch, str(n)), n) for n in (rows, 10 * rows)}
            pace = _pace(model, inputs[rows], runs)
        flags = [f"--set={key}={value}" for key, value in settings.changed().items()]
        measured = {count: _run(path, flags) for count, path in inputs.items()}
    seconds, peak = measured[rows]
    return {
        "model": settings.model_name,
        "measure": "carpool run, loading included",
        "workloads": {
            f"{count} rows": {"seconds": s, "MiB": p, "vs_time": s / seconds, "vs_memory": p / peak}
            for count, (s, p) in measured.items()
        },
        "run_vs_engine": pace,
    }


class _Loaded:
    """A bulk runner over a model that is already loaded, so that loading is not timed."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def identity(self) -> object:
        return None

    def answers(self, dataset: Dataset, skip: int) -> Answers:
        return answer_with(self._model, dataset.rows(skip))


def _pace(model: Model, path: Path, runs: int) -> float:
    """A job's rate, files included, over that of `Model.map` on the same inputs in memory."""
    inputs = [row.input for row in Dataset(str(path), ReadOptions()).rows()]

    def from_memory() -> None:
        list(model.map(inputs))

    def from_files() -> None:
        dataset = Dataset(str(path), ReadOptions())
        job.run(dataset, f"{path}.out.jsonl", _Loaded(model), overwrite=True)

    from_memory()  # The first pass over the inputs also warms the model up.
    ratios = []
    for _ in range(runs):
        seconds = {from_memory: 0.0, from_files: 0.0}
        # Each goes first once, so that a drift in the machine's speed favours neither.
        for work in (from_memory, from_files, from_files, from_memory):
            seconds[work] += timeit.timeit(work, number=1)
        ratios.append(seconds[from_memory] / seconds[from_files])
    return statistics.median(ratios)


def _run(path: Path, flags: list[str]) -> tuple[float, float]:
    command = [sys.executable, "-m", "carpool_deploy", "run", str(path), "--overwrite", *flags]
    started = time.perf_counter()
    with subprocess.Popen([*command, "-o", f"{path}.out.jsonl"]) as process:
        peak, watched = 0, psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, watched.memory_info().rss)
            time.sleep(_SAMPLE_SECONDS)
    if process.returncode:
        raise SetupError("the run failed; --bulk needs a model that takes plain text or images")
    return time.perf_counter() - started, peak / MIB


def _write_texts(stem: Path, count: int) -> Path:
    with (path := stem.with_suffix(".jsonl")).open("w") as file:
        for number in range(count):
            text = " ".join(random.choices(_WORDS, k=random.randint(3, 30)))
            print(json.dumps({"id": number, "inputs": text}), file=file)
    return path


def _write_images(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        pixels = os.urandom(3 * _IMAGE_SIDE**2)
        Image.frombytes("RGB", (_IMAGE_SIDE,) * 2, pixels).save(folder / f"{number}.bmp")
    return folder
