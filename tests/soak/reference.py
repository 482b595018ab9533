"""The answers that plain transformers gives to the soak's prompts, each alone."""

import hashlib
import string

import numpy as np
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from support.oracle import oracle

TEMPERATURE = 0.8
TOP_P = 0.9
DEFAULT_TOP_K = 50
SMALLEST_LEAD = 1e-3


class NearTie(Exception):
    """A choice of token that float32's rounding could change. Such a call is left out."""


class Reference:
    """A model in plain transformers. Each method gives the ids of an answer's tokens."""

    def __init__(self, model_id):
        self._oracle = oracle(model_id)
        self.tokenizer = self._oracle.tokenizer
        self.decode = self._oracle.decode

    def greedy(self, prompt, length):
        return self._generate(prompt, length, [])

    def beams(self, prompt, length):
        return self._oracle.ids(prompt, max_new_tokens=length, num_beams=2)

    def sampled(self, prompt, length, seed, sequence=0):
        """Adding Gumbel noise and taking the best token is a draw from transformers' distribution.

        The logits and their warping are transformers' own. Only the seed's noise is Carpool's.
        """
        prompt_length = len(self._oracle.encode(prompt))

        def add_noise(ids, scores):
            position = ids.shape[1] - prompt_length
            return scores + _noise(seed, sequence, position, scores.shape[1])

        warpers = [
            TemperatureLogitsWarper(TEMPERATURE),
            TopKLogitsWarper(DEFAULT_TOP_K),
            TopPLogitsWarper(TOP_P),
        ]
        return self._generate(prompt, length, [*warpers, add_noise])

    def letters_after(self, prompt, prefix, num_letters):
        """The greedy answer under the regex `prefix[a-z]{num_letters}`."""
        prompt_length = len(self._oracle.encode(prompt))
        letters = self._oracle.encode(string.ascii_lowercase)
        allowed = [[token] for token in self._oracle.encode(prefix)] + [letters] * num_letters

        def mask(ids, scores):
            tokens = allowed[ids.shape[1] - prompt_length]
            masked = torch.full_like(scores, -torch.inf)
            masked[:, tokens] = scores[:, tokens]
            return masked

        return self._generate(prompt, len(allowed), [mask])

    def _generate(self, prompt, length, processors):
        ids = torch.tensor([self._oracle.encode(prompt)])
        output = self._oracle.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length,
            logits_processor=[*processors, _refuse_near_ties],
        )
        return output[0, ids.shape[1] :].tolist()


def _refuse_near_ties(ids, scores):
    best, second = scores[0].topk(2).values
    if best - second < SMALLEST_LEAD:
        raise NearTie
    return scores


def _noise(seed, sequence, position, vocab_size):
    """The random stream that a seed names: SplitMix64, keyed by a hash, at each token's id."""
    digest = hashlib.sha256(f"{seed} {sequence} {position}".encode()).digest()
    key = np.uint64(int.from_bytes(digest[:8]))
    state = np.arange(vocab_size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform = ((state >> np.uint64(41)) + 0.5) / 2**23
    return torch.from_numpy(-np.log(-np.log(uniform))).float()
