"""Replays decode passes as CUDA graphs, which takes the cost of launching kernels away."""

import os
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from carpool.batching.blocks import blocks_for
from carpool.batching.plans import Span

if TYPE_CHECKING:
    from carpool.generation.runners.packed import PackedModel
    from carpool.generation.runners.speedups.triton_attention import TritonBatch

_LARGEST_BUCKET = 256
_NO_SLOT = -1

Replay = Callable[[], object]


def has_triton(device: torch.device) -> bool:
    """Triton's interpreter runs this whole path on a CPU, slowly, for testing."""
    can_run = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return can_run and find_spec("triton") is not None


def bucket_sizes(max_rows: int) -> list[int]:
    largest = min(max_rows, _LARGEST_BUCKET)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, _LARGEST_BUCKET, 32))
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    """A graph reads and writes fixed addresses, so each bucket has a batch that is refilled."""

    def __init__(self, model: "PackedModel", max_rows: int, max_length: int) -> None:
        from carpool.generation.runners.speedups.triton_attention import TritonBatch

        self._make_batch = partial(TritonBatch, kv=model.kv, device=model.device)
        self._sizes = bucket_sizes(max_rows)
        self._batches: dict[int, TritonBatch] = {}
        self._replays: dict[int, Replay] = {}
        filler = Span([0], 0, [0], sampled=True)
        self._logits = model.forward(self._make_batch([filler] * self._sizes[-1]))
        self._table = torch.zeros(
            self._sizes[-1], blocks_for(max_length), dtype=torch.int32, device=model.device
        )
        capture = _CudaCapture() if model.device.type == "cuda" else lambda run: run
        for size in reversed(self._sizes):  # Largest first, so that the others reuse its memory.
            batch = self._batches[size] = self._make_batch([filler] * size)
            batch.table = self._table[:size]
            batch.tiles(1)
            self._replays[size] = capture(partial(self._forward, model.forward, batch))

    def covers(self, spans: list[Span]) -> bool:
        return len(spans) <= self._sizes[-1] and all(
            len(span.tokens) == 1 and span.sampled and blocks_for(span.end) <= self._table.shape[1]
            for span in spans
        )

    def logits(self, spans: list[Span]) -> Tensor:
        rows = len(spans)
        size = self._sizes[bisect_left(self._sizes, rows)]
        given, fixed = self._make_batch(spans), self._batches[size]
        # Filler rows write no keys and attend to none.
        for source, target, filler in (
            (given.ids, fixed.ids, 0),
            (given.positions, fixed.positions, 0),
            (given.slots, fixed.slots, _NO_SLOT),
            (given.sampled, fixed.sampled, 0),
            (given.tiles(1), fixed.tiles(1), 0),
        ):
            target[:rows].copy_(source)
            if rows < size:
                target[rows:].fill_(filler)
        self._table[:rows, : given.table.shape[1]].copy_(given.table)
        self._replays[size]()
        return self._logits[:rows].clone()  # The next replay overwrites it.

    def _forward(self, forward: Callable[["TritonBatch"], Tensor], batch: "TritonBatch") -> None:
        batch.layers_seen = 0
        self._logits[: len(batch.ids)].copy_(forward(batch))


class _CudaCapture:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Replay) -> Replay:
        run()  # Kernels compile and libraries allocate on first use, which a capture forbids.
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using the GPU meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            run()
        return graph.replay
