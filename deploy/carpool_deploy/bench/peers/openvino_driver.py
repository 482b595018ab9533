"""Drives OpenVINO GenAI's continuous batching, with its prefix cache."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import openvino_genai as genai
from openvino import Tensor

from carpool_deploy.bench.peers.driver import Driver, check_deadline, shared_prefix
from carpool_deploy.bench.workloads import Item

_KV_CACHE_GB = 2
_BLOCK_TOKENS = 32


class OpenVinoDriver(Driver):
    """A continuous batching pipeline on the CPU."""

    def __init__(self, folder: Path, precision: str) -> None:
        scheduling = genai.SchedulerConfig()
        scheduling.cache_size = _KV_CACHE_GB
        scheduling.enable_prefix_caching = True
        model = folder / "q8_0.gguf" if precision == "q8_0" else folder / "openvino" / precision
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduling, "CPU")
        self._request_ids = count()
        self._cached_prefix: list[int] = []

    def generate(self, items: list[Item], deadline: float) -> list[list[int]]:
        prefix = shared_prefix(items)
        # Only whole blocks are cached: requests that share a part-filled one get wrong tokens.
        prefix = prefix[: len(prefix) // _BLOCK_TOKENS * _BLOCK_TOKENS]
        if prefix and prefix != self._cached_prefix:
            # Requests that arrive together share nothing unless the prefix is already cached.
            self._run([Item(prefix, 1)], deadline)
            self._cached_prefix = prefix
        return self._run(items, deadline)

    def _run(self, items: list[Item], deadline: float) -> list[list[int]]:
        handles = [self._add(item) for item in items]
        try:
            while self._pipeline.has_non_finished_requests():
                check_deadline(deadline)
                self._pipeline.step()
        except TimeoutError:
            for handle in handles:
                handle.cancel()
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()
            raise
        return [handle.read_all()[0].generated_ids for handle in handles]

    def _add(self, item: Item) -> Any:
        prompt = Tensor(np.array([item.prompt], np.int64))
        config = genai.GenerationConfig(max_new_tokens=item.new_tokens, ignore_eos=True)
        return self._pipeline.add_request(next(self._request_ids), prompt, config)
