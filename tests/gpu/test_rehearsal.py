"""Rehearses `make gpu-check`, so that its time on a GPU is not spent on typos.

On the fake device every figure is made up. A stage must only run through and report.
"""

import json
import sys
from unittest.mock import patch

import pytest
import torch

from gpu.checkpoints import TINY
from support.needs import require

require(sys.platform == "linux", "Triton")

from gpu import check  # noqa: E402
from gpu.fake_device import FakeGpu  # noqa: E402
from gpu.stages import Trial  # noqa: E402


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    shape = TINY | {"num_hidden_layers": 1, "max_position_embeddings": 40960}
    folders = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("results")
    return Trial(shape, *folders, repeats=1, copies=3, kv_cache_mb=6)


def run(stage, trial):
    has_passed = check.run_stage(stage, trial)
    report = json.loads((trial.results / f"{stage}.json").read_text())
    assert has_passed == (not report["missed"])
    return report


@pytest.mark.parametrize("stage", ["at_size", "memory", "speed", "invariance", "tuning"])
def test_a_stage_runs_through_on_the_fake_device(trial, stage):
    with FakeGpu().installed(), patch.object(torch.profiler, "profile"):
        assert run(stage, trial)["figures"]


@pytest.mark.parametrize("stage", ["generation_fault", "task_fault"])
def test_a_missed_target_fails_its_stage(trial, stage):
    with FakeGpu().installed():  # It has no asserts to trip.
        assert run(stage, trial)["missed"] == ["noticed is False, and should be == True"]


def test_the_stages_that_need_real_numbers_run_on_a_cpu(tmp_path):
    trial = Trial(TINY, tmp_path, tmp_path, repeats=1)
    trial.checkpoint(dtype=torch.float32)
    assert run("captured_collectives", trial)["figures"] == {"counted": 2, "is_right": True}
    assert run("peers", trial)["figures"]["against_transformers"] > 0


def test_what_the_machine_lacks_is_reported_as_not_run(trial):
    assert run("two_gpus", trial)["not_run"] == "it needs two GPUs"
    assert run("vllm", trial)["not_run"] == "it needs vllm"


def test_a_stage_that_hangs_is_a_miss(trial):
    assert check.run_apart("kernels", trial, seconds=0.01)["missed"] == ["it took over 0.01 s"]
