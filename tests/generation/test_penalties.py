"""Penalties as rows come, go and change places, against transformers on each row."""

import math
import random

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from carpool.plans.sampling import Penalties, SamplingMetadata
from carpool.runner.penalties import SeenTokens, apply_penalties

VOCAB = 40


def test_what_stays_on_the_device_is_never_stale():
    rng, seen, rows = random.Random(0), SeenTokens(), []
    torch.manual_seed(0)
    for _ in range(300):
        if not rows or rng.random() < 0.2:
            rows.append((rng.sample(range(VOCAB), 5), [], rng.choice([0.001, 1.3, 1000.0])))
            rows = rng.sample(rows, min(4, len(rows)))
        unpenalised = [SamplingMetadata()] * (rng.random() < 0.1)
        sampling = unpenalised + [
            SamplingMetadata(penalties=Penalties(prompt, answer, len(answer), factor, 0, 0))
            for prompt, answer, factor in rows
        ]
        scores = torch.randn(len(sampling), VOCAB)
        scores[:, 0] = -math.inf
        expected = scores.clone()
        for row, (prompt, answer, factor) in enumerate(rows, len(unpenalised)):
            plain = RepetitionPenaltyLogitsProcessor(factor)
            expected[row] = plain(torch.tensor([prompt + answer]), scores[None, row])
        apply_penalties(scores, sampling, seen)
        assert torch.equal(scores, expected)
        for _, answer, _ in rows:
            answer += rng.sample(range(VOCAB), rng.randrange(2))
