"""Replays decode passes as CUDA graphs, which takes the cost of launching kernels away."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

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
    """A graph reads and writes fixed addresses, so each bucket has a batch that is refilled."""

    def __init__(
        self, forward: Forward, kv: KvCache, device: torch.device, max_rows: int, max_length: int
    ) -> None:
        from carpool.attention.triton_backend import TritonAttentionBackend

        self._make_batch = partial(TritonAttentionBackend, kv=kv, device=device)
        self._sizes = bucket_sizes(max_rows)
        self._batches: dict[int, TritonAttentionBackend] = {}
        self._replays: dict[int, Replay] = {}
        filler = Span([0], 0, [0], sampled=True)
        self._logits = forward(self._make_batch([filler] * self._sizes[-1]))
        self._table = torch.zeros(
            self._sizes[-1], blocks_for(max_length), dtype=torch.int32, device=device
        )
        capture = _CudaCapture() if device.type == "cuda" else lambda run: run
        for size in reversed(self._sizes):  # Largest first, so that the others reuse its memory.
            batch = self._batches[size] = self._make_batch([filler] * size)
            batch.table = self._table[:size]
            batch.tiles(1)
            self._replays[size] = capture(partial(self._forward, forward, batch))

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

    def _forward(
        self, forward: Callable[["TritonAttentionBackend"], Tensor], batch: "TritonAttentionBackend"
    ) -> None:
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
