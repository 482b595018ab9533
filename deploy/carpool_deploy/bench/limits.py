"""The least time that a workload could take on this CPU, by measured bandwidth and arithmetic."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from carpool.kernels.cpu import library
from carpool.kernels.formats import GROUP
from carpool.layers.native_linear import NativeLinear
from carpool.platform.units import GIB
from carpool_deploy.bench.workloads import Workload

_SIDE = 448  # A product this small stays in the cache, and often runs undisturbed.
_SECONDS = 3


@dataclass(frozen=True)
class Limits:
    rates: dict[str, float]
    layer_weights: int
    head_weights: int
    bytes_per_weight: float

    @classmethod
    def measure(cls, config: Any, rounded_to: torch.dtype | None) -> "Limits":
        """The best that torch or the native kernel does."""
        square, tall = torch.ones(_SIDE, _SIDE), torch.ones(GIB // 4 // _SIDE, _SIDE)
        reads, products = [(tall.sum, tall.nbytes)], [partial(torch.mm, square, square)]
        if not library.why_not(torch.float32):
            streamed = NativeLinear(tall, None)
            reads.append((partial(streamed, square[0]), streamed.panels.nbytes))
            products.append(partial(NativeLinear(square, None, rounded_to), square))
        rates = {
            "bandwidth": max(size / _quickest(read) for read, size in reads),
            "arithmetic": 2 * _SIDE**3 / min(map(_quickest, products)),
        }
        heads = config.num_attention_heads + config.num_key_value_heads
        per_layer = config.hidden_size * (
            2 * heads * config.head_dim + 3 * config.intermediate_size
        )
        head = config.hidden_size * config.vocab_size
        size = rounded_to.itemsize + 4 / GROUP if rounded_to else 2
        return cls(rates, config.num_hidden_layers * per_layer, head, size)

    def least_seconds(self, workload: Workload) -> tuple[str, float]:
        """Each pass reads every weight, and each new token meets each. Attention is left out."""
        tokens = sum(prompt + new - 1 - workload.shared_prefix for prompt, new in workload.shapes)
        tokens += 0 if workload.is_warmed else workload.shared_prefix
        passes = max(new for _, new in workload.shapes)
        needs = {
            "bandwidth": passes * (self.layer_weights + self.head_weights) * self.bytes_per_weight,
            "arithmetic": 2
            * (tokens * self.layer_weights + workload.output_tokens * self.head_weights),
        }
        bound = max(needs, key=lambda name: needs[name] / self.rates[name])
        return bound, needs[bound] / self.rates[bound]


def _quickest(work: Callable[[], object]) -> float:
    seconds: list[float] = []
    while sum(seconds) < _SECONDS:
        seconds.append(timeit.timeit(work, number=1))
    return min(seconds)
