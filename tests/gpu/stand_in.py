"""A device that does nothing for a set time, behind the real staging of a GPU's pass.

It shows whether the host keeps up. A bundle's `model.py` calls `install` before it loads.
"""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from carpool.attention.device_table import DeviceTable
from carpool.attention.kv_cache import KvCache
from carpool.generation import engine
from carpool.plans.blocks import blocks_for
from carpool.runner.base import PassResult, RunnerInfo
from carpool.runner.cuda_graphs import PassGraphs
from carpool.runner.local import LocalRunner
from carpool.runner.packed_model import PackedModel
from support.names import ROOT

CPU = torch.device("cpu")
MAX_ROWS = 256
WARM_UP_PASSES, TIMED_PASSES, COUNTED_PASSES = 500, 500, 16
_TOKENS_PER_ITEM = 16  # Llama-3-8B's


class StandInRunner(LocalRunner):
    """Once `rows` rows are decoding, it times some passes and counts the calls of more."""

    def __init__(self, text, max_length, rows, seconds, report):
        model = PackedModel(_stage_only, KvCache(1), CPU)
        model.kv.table = DeviceTable(MAX_ROWS, blocks_for(max_length), CPU)
        model.backend = lambda batch, kv: None
        model.graphs = PassGraphs(_stage_only, model.kv, CPU, MAX_ROWS, 512)
        model.graphs._replays = dict.fromkeys(model.graphs._replays, lambda: None)
        model.graphs._logits.zero_()
        info = RunnerInfo(
            True, 0, MAX_ROWS, 8192, 2**21, 2**21, 1, (0,), "stand-in", "none", (), True
        )
        super().__init__(model, info, CPU, "torch")
        self._text, self._rows, self._seconds, self._report = text, rows, seconds, report
        self._busy_until = self._sampled_at = self._slept = 0.0
        self._full_passes = 0
        self._marks, self._calls = [], Counter()

    def submit(self, plan):
        super().submit(plan)
        self._busy_until = max(self._busy_until, time.perf_counter()) + self._seconds

    @torch.inference_mode()
    def submit_sampling(self, sampling):
        super().submit_sampling(sampling)
        self._sampled_at = self._busy_until = max(self._busy_until, time.perf_counter())
        if self._sampled[0]:  # Real text, since a token's cost depends on how often it recurs.
            rows, tokens = self._sampled[0]._on_host[: 2 * len(sampling)].view(2, -1)
            tokens.copy_(self._text[(rows.long() * 97 + self._full_passes) % len(self._text)])

    def collect(self):
        pause = max(0, self._sampled_at - time.perf_counter())
        time.sleep(pause)
        self._slept += pause
        sampled = super().collect().sampled
        if len(sampled) == self._rows:
            self._after_full_pass()
        return PassResult(sampled, self._seconds)

    def _after_full_pass(self):
        self._full_passes += 1
        timed = self._full_passes - WARM_UP_PASSES
        if timed in (0, TIMED_PASSES):
            self._marks.append((time.perf_counter(), self._slept))
        if timed == TIMED_PASSES:
            sys.setprofile(self._count_call)
        if timed == TIMED_PASSES + COUNTED_PASSES:
            sys.setprofile(None)
            (start, slept_before), (end, slept) = self._marks
            figures = {
                "busy": TIMED_PASSES * self._seconds / (end - start),
                "host_ms": 1000 * (end - start - slept + slept_before) / TIMED_PASSES,
                "calls": self._calls.total() // COUNTED_PASSES,
                "most_called": {k: n // COUNTED_PASSES for k, n in self._calls.most_common(70)},
            }
            Path(self._report).write_text(json.dumps(figures))

    def _count_call(self, frame, event, callee):
        if event == "call":
            self._calls[f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"] += 1
        elif event == "c_call":
            self._calls[f"{frame.f_code.co_name}: {callee.__name__}"] += 1


def _stage_only(batch, attention):
    if attention:
        attention._work_list(_TOKENS_PER_ITEM)
    return torch.zeros(len(batch.sampled), 8)


def install():
    def load_runner(checkpoint, settings, max_length):
        prose = " ".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
        text = torch.tensor(checkpoint.tokenizer().encode(prose))
        return StandInRunner(text, max_length, *json.loads(os.environ["STAND_IN"])), []

    engine.load_runner = load_runner
