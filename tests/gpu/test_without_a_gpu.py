"""The GPU path, checked on a CPU. Triton picks its mode at import, hence the processes."""

import json
import os
import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import pytest

from carpool_deploy.bench.workloads import WORKLOADS, Workload
from gpu import benchmark
from gpu.check import TARGETS
from gpu.portable_checks import TINY
from support.names import ROOT
from support.needs import require

# The most shared memory that one block may use.
SHARED_BYTES = {"75": 64 * 1024, "86": 99 * 1024, "90": 227 * 1024}
NOT_ON_A_BARE_MACHINE = ("pydantic", "psutil", "prometheus_client", "accelerate", "peft", "pytest")


def python(*arguments, **env):
    require(sys.platform == "linux", "Triton")
    env |= {"PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


def test_kernels_and_graphs_in_the_interpreter_with_only_torch_transformers_and_triton():
    code = (
        f"import sys, unittest; sys.modules.update(dict.fromkeys({NOT_ON_A_BARE_MACHINE}));"
        "import gpu.check, gpu.cuda_checks, carpool.platform.resources as machine;"
        # Only a CPU's memory is measured with psutil.
        "machine.free_memory = lambda: 2**30; machine.resident_memory = lambda run: (0, 0);"
        "unittest.main('gpu.portable_checks')"
    )
    assert "Ran 5 tests" in python("-c", code, TRITON_INTERPRET="1").stderr


def test_the_kernels_compile_for_t4_a10g_and_h100(tmp_path):
    used = json.loads(python("-m", "gpu.ahead_of_time", TRITON_CACHE_DIR=str(tmp_path)).stdout)
    assert used.keys() == SHARED_BYTES.keys()
    assert all(0 < used[capability] <= SHARED_BYTES[capability] for capability in used), used


@pytest.mark.parametrize("is_bare", [False, True])
def test_the_benchmark_computes_its_figures_and_says_what_they_include(monkeypatch, is_bare):
    # By this clock every run takes one second, so a rate is the number of tokens that were made.
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=count().__next__))
    monkeypatch.setattr(benchmark, "memory_bandwidth", lambda: 1e9)
    if is_bare:
        monkeypatch.setattr(benchmark, "find_spec", lambda name: name != "pydantic")
    workloads = [WORKLOADS["single"], Workload("mixed", [(5, 7), (40, 2)])]
    figures = benchmark.measure(TINY, workloads, kv_cache_mb=8)
    assert figures["path"].startswith("packed")
    assert figures["carpool"] == figures["padded"] == {"single": 64, "mixed": 9, "eight": 512}
    layer = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96 + 2 * 64
    bytes_per_token = 4 * (2 * layer + 64 + 128 * 64)
    assert [read(figures) for read in TARGETS.values()] == [64 * bytes_per_token / 1e9, 1, 1]
    assert ("the whole engine needs pydantic" in figures["includes"]) == is_bare
    assert (figures["includes"] == benchmark.WHOLE_ENGINE) != is_bare
