"""Drives CTranslate2 with batches of like length, and with its static prompt."""

import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from ctranslate2 import Generator

from carpool.platform.resources import cores
from carpool_deploy.bench.peers.driver import Driver, check_deadline, shared_prefix
from carpool_deploy.bench.workloads import Item


class CTranslate2Driver(Driver):
    """A generator on the CPU. It has no continuous batching, so requests are grouped by length."""

    def __init__(self, folder: Path, precision: str) -> None:
        model = folder / "ctranslate2"
        self._generator = Generator(str(model), compute_type=precision, intra_threads=cores())
        self._vocabulary = json.loads((model / "vocabulary.json").read_bytes())

    def generate(self, items: list[Item], deadline: float) -> list[list[int]]:
        prefix_length = len(shared_prefix(items))
        groups: dict[int, list[int]] = defaultdict(list)
        for index, item in enumerate(items):
            groups[len(item.prompt).bit_length()].append(index)
        answers: dict[int, list[int]] = {}
        for indexes in groups.values():
            batch = [items[index] for index in indexes]
            answers.update(zip(indexes, self._run(batch, prefix_length, deadline), strict=True))
        return [answers[index] for index in range(len(items))]

    def _run(self, items: list[Item], prefix_length: int, deadline: float) -> list[list[int]]:
        """It prefills up to the shortest prompt, and counts the rest of each prompt as steps."""
        prompts = [[self._vocabulary[token] for token in item.prompt] for item in items]
        shortest = min(map(len, prompts))
        steps = [len(item.prompt) - shortest + item.new_tokens for item in items]

        def should_stop(result: Any) -> bool:
            return result.step + 1 >= steps[result.batch_id] or time.perf_counter() > deadline

        results = self._generator.generate_batch(
            [prompt[prefix_length:] for prompt in prompts],
            static_prompt=prompts[0][:prefix_length] or None,
            max_length=max(steps),
            end_token=[],
            include_prompt_in_result=False,
            callback=should_stop,
        )
        check_deadline(deadline)
        pairs = zip(results, items, strict=True)
        return [result.sequences_ids[0][: item.new_tokens] for result, item in pairs]
