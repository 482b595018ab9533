"""What a user of plain transformers would run. Each returns the number of useful tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from carpool_deploy.bench.workloads import Contender, Item

_RESULT_SECONDS = 900


def padded_call(model: Any) -> Contender:
    """One left-padded `generate` call, in which every row runs as long as the longest."""

    def run(items: list[Item]) -> int:
        width = max(len(item.prompt) for item in items)
        longest = max(item.new_tokens for item in items)
        rows = [[-1] * (width - len(item.prompt)) + item.prompt for item in items]
        ids = torch.tensor(rows, device=model.device)
        output = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            min_new_tokens=longest,
            max_new_tokens=longest,
            do_sample=False,
            pad_token_id=0,
        )
        return sum(min(item.new_tokens, output.shape[1] - width) for item in items)

    return run


@contextmanager
def continuous_batching(model: Any, kv_tokens: int = 20_480) -> Iterator[Contender]:
    on_gpu = model.device.type == "cuda"
    block_size = 256 if on_gpu else 32
    manager = model.init_continuous_batching(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        continuous_batching_config=ContinuousBatchingConfig(
            num_blocks=kv_tokens // block_size,
            block_size=block_size,
            max_batch_tokens=8192 if on_gpu else 512,
        ),
    )

    def run(items: list[Item]) -> int:
        for item in items:
            manager.add_request(item.prompt, max_new_tokens=item.new_tokens)
        return sum(len(manager.get_result(timeout=_RESULT_SECONDS).generated_tokens) for _ in items)

    manager.start()
    try:
        yield run
    finally:
        manager.stop(block=True)
