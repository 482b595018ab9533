"""Checks that mean something only on a real GPU."""

import math
import unittest
import warnings

import numpy as np
import torch

from carpool.plans.forward import PackedPlan, Span
from carpool.plans.sampling import BeamGroup, SamplingFilters, SamplingMetadata, TokenBias
from carpool.runner.sampler import sample
from gpu.driving import DEVICE, build_runner, generate, random_model
from gpu.portable_checks import SMALL_BATCHES, TINY, TOLERANCES

DRAWS = [
    SamplingMetadata(),
    SamplingMetadata(
        SamplingFilters(0.8, top_k=20), noise_key=1, with_logprob=True, num_alternatives=2
    ),
    SamplingMetadata(
        SamplingFilters(top_p=0.9, min_p=0.01, typical_p=0.9), noise_key=-2, allowed=b"\x55" * 16
    ),
    SamplingMetadata(
        repetition_penalty=1.3,
        repeated=(np.array([1, 2]),),
        biases=(TokenBias(np.array([3, 4]), np.array([2.0, -math.inf], np.float32)),),
        beam_group=BeamGroup(1, width=2, num_candidates=4, end_tokens=(2,), renormalises=False),
    ),
    SamplingMetadata(forced=(7,)),
]


class OnDevice(unittest.TestCase):
    def test_sampling_agrees_with_the_cpu(self):
        logits = torch.randn(len(DRAWS), 128, generator=torch.Generator().manual_seed(0))
        on_cpu, on_gpu = (sample(logits.to(device, copy=True), DRAWS) for device in ("cpu", DEVICE))
        for expected, got in zip(on_cpu, on_gpu, strict=True):
            self.assertEqual([pick.token for pick in got], [pick.token for pick in expected])

    def test_a_step_waits_for_the_device_once(self):
        runner = build_runner(random_model("llama", torch.float16, **TINY), **SMALL_BATCHES)
        for tokens in ([1, 2, 3], [1]):
            plan = PackedPlan([Span(tokens, 0, [row], True) for row in range(len(DRAWS))])
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                runner.run(plan, DRAWS)
                torch.cuda.set_sync_debug_mode("default")
            waits = [
                f"{w.filename}:{w.lineno}" for w in caught if "called a sync" in str(w.message)
            ]
            self.assertEqual(len(waits), 1, waits)

    def test_the_fast_paths_pass_their_self_checks_in_every_dtype(self):
        for dtype in TOLERANCES:
            runner = build_runner(random_model("llama", dtype, **TINY), **SMALL_BATCHES)
            expected = ("lean_layers", "triton_attention", "cuda_graphs")
            self.assertEqual(runner.info.speedups, expected)
            self.assertEqual(len(generate(runner, [([1, 2], 20)])[0]), 20)
