"""Replays decode passes as CUDA graphs, which takes the cost of launching kernels away."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from carpool.attention.batch import PackedBatch
from carpool.attention.kv_cache import KvCache
from carpool.models.transformers_forward import Forward
from carpool.plans.blocks import blocks_for
from carpool.plans.forward import Span

if TYPE_CHECKING:
    from carpool.attention.triton_backend import TritonAttentionBackend

_LARGEST_BUCKET = 256
_NO_SLOT = -1

Replay = Callable[[], object]


def bucket_sizes(max_rows: int) -> list[int]:
    largest = min(max_rows, _LARGEST_BUCKET)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, _LARGEST_BUCKET, 32))
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    """One CUDA graph of a decode pass for each bucket of batch sizes.

    A graph reads and writes fixed addresses, so each has inputs of its own that are refilled.
    """

    def __init__(
        self, forward: Forward, kv: KvCache, device: torch.device, max_rows: int, max_length: int
    ) -> None:
        self._forward = forward
        self._kv = kv
        self._device = device
        self._sizes = bucket_sizes(max_rows)
        self._inputs: dict[int, TritonAttentionBackend] = {}
        self._replays: dict[int, Replay] = {}
        filler = Span([0], 0, [0], sampled=True)
        largest = self._prepare([filler] * self._sizes[-1])
        self._logits = forward(largest.batch, largest)
        self._table = torch.zeros(
            self._sizes[-1], blocks_for(max_length), dtype=torch.int32, device=device
        )
        capture = _CudaCapture() if device.type == "cuda" else lambda run: run
        for size in reversed(self._sizes):  # The smaller graphs reuse the largest one's memory.
            attention = self._inputs[size] = self._prepare([filler] * size)
            attention.table = self._table[:size]
            attention.tiles(1)
            self._replays[size] = capture(partial(self._run, attention))

    def covers(self, spans: list[Span]) -> bool:
        return len(spans) <= self._sizes[-1] and all(
            len(span.tokens) == 1 and span.sampled and blocks_for(span.end) <= self._table.shape[1]
            for span in spans
        )

    def logits(self, spans: list[Span]) -> Tensor:
        rows = len(spans)
        size = self._sizes[bisect_left(self._sizes, rows)]
        given, fixed = self._prepare(spans), self._inputs[size]
        # Filler rows write no keys and attend to none.
        for source, target, filler in (
            (given.batch.ids, fixed.batch.ids, 0),
            (given.batch.positions, fixed.batch.positions, 0),
            (given.batch.slots, fixed.batch.slots, _NO_SLOT),
            (given.batch.sampled, fixed.batch.sampled, 0),
            (given.tiles(1), fixed.tiles(1), 0),
        ):
            target[:rows].copy_(source)
            if rows < size:
                target[rows:].fill_(filler)
        self._table[:rows, : given.table.shape[1]].copy_(given.table)
        self._replays[size]()
        return self._logits[:rows].clone()  # The next replay overwrites it.

    def _prepare(self, spans: list[Span]) -> "TritonAttentionBackend":
        from carpool.attention.triton_backend import TritonAttentionBackend

        return TritonAttentionBackend(PackedBatch(spans, self._device), self._kv)

    def _run(self, attention: "TritonAttentionBackend") -> None:
        attention.layer_options.clear()
        batch = attention.batch
        self._logits[: len(batch.ids)].copy_(self._forward(batch, attention))


class _CudaCapture:
    """Records functions as CUDA graphs that share one memory pool."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Replay) -> Replay:
        run()  # Kernels compile and libraries allocate on first use, which a capture forbids.
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using the GPU meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            run()
        return graph.replay
