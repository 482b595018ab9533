"""Drives vLLM by itself, through `LLM.generate`."""

import os
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

from carpool.platform.units import GIB
from carpool_deploy.bench.peers.driver import Driver, check_deadline
from carpool_deploy.bench.workloads import Item


class VllmDriver(Driver):
    """vLLM's offline engine, compiled, and with no text to write."""

    def __init__(self, folder: Path, precision: str) -> None:
        options = {}
        if current_platform.is_cpu():  # It is quickest in one process that has every core.
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            options["kv_cache_memory_bytes"] = 2 * GIB
        checkpoint = (folder / "checkpoint").read_text()
        self._llm = LLM(checkpoint, dtype=precision, max_model_len=-1, **options)

    def generate(self, items: list[Item], deadline: float) -> list[list[int]]:
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        outputs = self._llm.generate(
            [{"prompt_token_ids": item.prompt} for item in items],
            [SamplingParams(max_tokens=item.new_tokens, **greedy) for item in items],
            use_tqdm=False,
        )
        check_deadline(deadline)
        return [list(output.outputs[0].token_ids) for output in outputs]
