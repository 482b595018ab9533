"""Carpool and its peers take turns at each workload, and are compared within that one run."""

import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from carpool.errors import SetupError
from carpool.layers.linear_methods import rounding
from carpool.models.checkpoint import Checkpoint, locate
from carpool.platform.resources import cores
from carpool_deploy.bench.limits import Limits
from carpool_deploy.bench.peers import environment
from carpool_deploy.bench.peers.process import Peer
from carpool_deploy.bench.report import Figures
from carpool_deploy.bench.timing import bench_settings, carpool_contender, load, timed
from carpool_deploy.bench.workloads import WARM_UP, WORKLOADS, Item, Workload

# The usual winners go first, since they set the time that the others get.
ENTRIES = (
    ("openvino", "f16"),
    ("openvino", "q8_0"),
    ("ctranslate2", "int8"),
    ("ctranslate2", "float32"),
    ("llama.cpp", "q8_0"),
    ("llama.cpp", "f16"),
)
_FULL_PRECISION = ("f16", "float32")
_HOPELESS = 1.5  # A peer that takes this much longer than a rival of its class is stopped.
_OURS: dict[str, Literal["int8"] | None] = {"carpool": None, "carpool int8": "int8"}

Seconds = dict[str, list[float]]


def measure(overrides: dict[str, object], workloads: list[Workload], runs: int) -> Figures:
    settings = bench_settings({"device": "cpu", **overrides})
    config = Checkpoint.find(settings).config()
    if config.model_type != "llama":
        raise SetupError("--peers converts Llama models only; choose another --model")
    if (shared := WORKLOADS["shared_prefix"]) in workloads:
        workloads = [*workloads, replace(shared, name="warm_prefix", is_warmed=True)]
    with ExitStack() as stack:
        peers = stack.enter_context(started(locate(settings.model_id)))
        ours, limits = {}, {}
        for name, kind in _OURS.items():
            own = replace(settings, quantize=kind)
            ours[name] = carpool_contender(stack.enter_context(load(own)))
            rounded_to = rounding(own, torch.device("cpu"), generates=True)
            limits[name] = Limits.measure(config, rounded_to)
        rows = {}
        for workload in workloads:
            seconds: Seconds = {name: [] for name in (*ours, *(peer.name for peer in peers))}
            for _ in range(runs):
                for name, contender in ours.items():
                    contender(WARM_UP.items(config.vocab_size))
                    seconds[name].append(timed(name, contender, workload, config.vocab_size))
                for peer in peers:
                    _take_turn(peer, workload, config.vocab_size, seconds)
            rows[workload.name] = _summarise(workload, seconds, limits)
    cold = [row for name, row in rows.items() if name in WORKLOADS]
    return {
        "model": settings.model_name,
        "cores": cores(),
        "limits": {name: limit.rates for name, limit in limits.items()},
        "race": rows,
        "geometric_mean": {
            name: statistics.geometric_mean(row[name]["vs_best"] for row in cold) for name in ours
        },
    }


@contextmanager
def started(checkpoint: str) -> Iterator[list[Peer]]:
    python, has_llama_cpp = environment.python(), environment.has_llama_cpp()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        convert = [str(python), "-m", "carpool_deploy.bench.peers.convert", checkpoint, folder]
        if subprocess.run(convert, stdout=sys.stderr).returncode:
            raise SetupError("the model could not be converted for the peers; the reason is above")
        entries = [entry for entry in ENTRIES if has_llama_cpp or entry[0] != "llama.cpp"]
        peers = [Peer(python, Path(folder), *entry) for entry in entries]
        for peer in peers:
            stack.callback(peer.stop)
        yield peers


def _take_turn(peer: Peer, workload: Workload, vocabulary: int, seconds: Seconds) -> None:
    def count(items: list[Item], limit: float) -> int:
        return sum(map(len, peer.generate(items, limit)))

    own = seconds[peer.name]
    if math.inf in own:
        return
    rivals = _rivals(seconds, any_precision=peer.precision not in _FULL_PRECISION)
    limit = _HOPELESS * min(rivals.values(), default=math.inf)
    peer.generate(WARM_UP.items(vocabulary))
    try:
        own.append(
            timed(peer.name, partial(count, limit=math.inf if own else limit), workload, vocabulary)
        )
    except TimeoutError:
        print(f"{workload.name}, {peer.name}: stopped after {limit:.2f} s", file=sys.stderr)
        own.append(math.inf)


def _rivals(seconds: Seconds, any_precision: bool) -> dict[str, float]:
    """Each peer's median so far."""
    return {
        name: statistics.median(runs)
        for name, runs in seconds.items()
        if runs and name not in _OURS and (any_precision or name.endswith(_FULL_PRECISION))
    }


def _summarise(workload: Workload, seconds: Seconds, limits: dict[str, Limits]) -> dict[str, Any]:
    """A peer that was stopped has no figures."""
    row: dict[str, Any] = dict.fromkeys(seconds)
    for name, runs in seconds.items():
        if (median := statistics.median(runs)) == math.inf:
            continue
        row[name] = {
            "rate": workload.output_tokens / median,
            "spread": (max(runs) - min(runs)) / median,
        }
        if name in _OURS:
            rivals = _rivals(seconds, any_precision=bool(_OURS[name]))
            best = min(rivals, key=rivals.__getitem__)
            bound, least = limits[name].least_seconds(workload)
            row[name] |= {"best_peer": best, "vs_best": rivals[best] / median}
            row[name] |= {"bound": bound, "share_of_limit": least / median}
    return row
