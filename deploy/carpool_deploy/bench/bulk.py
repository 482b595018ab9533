"""Shows that `carpool run` keeps up with the engine, in memory that does not grow with the rows."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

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
_IMAGE_SIDE = 592  # A bitmap of one MiB
_SAMPLE_SECONDS = 0.02
_WORDS = ("good", "film", "slow", "the", "never", "quite", "story", "and", "dull", "bright")


def measure(overrides: dict[str, object], runs: int) -> Figures:
    settings = resolve(overrides, {"model_id": DEFAULT_MODEL})
    with tempfile.TemporaryDirectory() as scratch:
        with Model(Service.load(settings)) as model:
            is_images = takes_images(model.task)
            rows, write = (_IMAGES, _write_images) if is_images else (_TEXTS, _write_texts)
            inputs = {n: write(Path(scratch, str(n)), n) for n in (rows, 10 * rows)}
            pace = sorted(_pace(model, inputs[rows]) for _ in range(runs))[runs // 2]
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
    def __init__(self, model: Model) -> None:
        self._model = model

    def identity(self) -> object:
        return None

    def answers(self, dataset: Dataset, skip: int) -> Answers:
        return answer_with(self._model, dataset.rows(skip))


def _pace(model: Model, path: Path) -> float:
    """The whole job's rate, files included, over that of one call with every input in memory."""
    inputs: list[Any] = [row.input for row in Dataset(str(path), ReadOptions()).rows()]
    started = time.perf_counter()
    model.predict(inputs)
    between = time.perf_counter()
    job.run(Dataset(str(path), ReadOptions()), f"{path}.out.jsonl", _Loaded(model), overwrite=True)
    return (between - started) / (time.perf_counter() - between)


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
