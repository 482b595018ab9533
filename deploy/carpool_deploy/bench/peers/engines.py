"""Drives one engine, in a process of its own: a line of items in, a line of new tokens out."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import urllib3

from carpool.platform.child_processes import die_with_parent
from carpool.platform.resources import cores
from carpool_deploy.bench.workloads import Item

Generate = Callable[[list[Item]], list[list[int]]]

_SLOTS = 32  # The workloads' largest burst
_CONTEXT = 1024


def openvino(folder: Path, precision: str) -> Generate:
    import numpy as np
    import openvino_genai as genai
    from openvino import Tensor

    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = 2
    scheduling.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(folder / f"{precision}.gguf", scheduling, "CPU")

    def generate(items: list[Item]) -> list[list[int]]:
        prompts = [Tensor(np.array([item.prompt], np.int64)) for item in items]
        configs = [genai.GenerationConfig(max_new_tokens=n, ignore_eos=True) for _, n in items]
        return [result.m_generation_ids[0] for result in pipeline.generate(prompts, configs)]

    return generate


def ctranslate2(folder: Path, precision: str) -> Generate:
    absent: dict[str, Any] = dict.fromkeys(["torch", "transformers"])
    sys.modules.update(absent)  # Only its converter needs them, and they are slow to import.
    from ctranslate2 import Generator

    folder /= "ctranslate2"
    generator = Generator(str(folder), compute_type=precision, intra_threads=cores())
    spelling = json.loads((folder / "vocabulary.json").read_text())

    def batch(items: list[Item], shared: int) -> list[list[int]]:
        """It reads up to the shortest prompt at once, and counts the rest of each as steps."""
        prompts = [[spelling[token] for token in item.prompt] for item in items]
        shortest = min(map(len, prompts))
        steps = [len(prompt) - shortest + count for prompt, count in items]
        results = generator.generate_batch(
            [prompt[shared:] for prompt in prompts],
            static_prompt=prompts[0][:shared] or None,
            max_length=max(steps),
            end_token=[],
            include_prompt_in_result=False,
            callback=lambda made: made.step >= steps[made.batch_id] - 1,
        )
        pairs = zip(results, items, strict=True)
        return [result.sequences_ids[0][: item.new_tokens] for result, item in pairs]

    def length_class(numbered: tuple[int, Item]) -> int:
        return len(numbered[1].prompt).bit_length()

    def generate(items: list[Item]) -> list[list[int]]:
        # With fewer than two tokens after the shared part, it echoes prompts in its answers.
        columns = zip(*(item.prompt[:-2] for item in items), strict=False)
        shared = len(list(takewhile(lambda column: len(set(column)) == 1 < len(items), columns)))
        answers: dict[int, list[int]] = {}
        for _, alike in groupby(sorted(enumerate(items), key=length_class), length_class):
            members = dict(alike)
            answers |= zip(members, batch(list(members.values()), shared), strict=True)
        return [answers[number] for number in range(len(items))]

    return generate


def llama_cpp(folder: Path, precision: str) -> Generate:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = {"model": folder / f"{precision}.gguf", "host": "127.0.0.1", "port": port}
    options |= {"parallel": _SLOTS, "ctx-size": _SLOTS * _CONTEXT, "threads": cores()}
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    flags += ["--kv-unified", "--offline", "--no-webui", "--log-disable"]
    server = subprocess.Popen(["llama-server", *flags], preexec_fn=die_with_parent(signal.SIGKILL))
    http = urllib3.HTTPConnectionPool("127.0.0.1", port, maxsize=_SLOTS, retries=False)
    while not _is_healthy(http):
        if server.poll() is not None:
            raise RuntimeError("llama-server has stopped")
        time.sleep(0.1)

    def complete(item: Item) -> Any:
        body = {"prompt": item.prompt, "n_predict": item.new_tokens, "ignore_eos": True}
        greedy = {"samplers": ["top_k"], "top_k": 1, "return_tokens": True}
        reply = http.request("POST", "/completion", json=body | greedy).json()
        # Having done all the work, it refuses to send a text that is not valid UTF-8.
        if reply.get("error", {}).get("message", "").startswith("Failed to parse input"):
            return [-1] * item.new_tokens
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["tokens"]

    callers = ThreadPoolExecutor(_SLOTS)
    return lambda items: list(callers.map(complete, items))


def _is_healthy(http: urllib3.HTTPConnectionPool) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        return http.request("GET", "/health").status == 200
    return False


ENGINES = {"openvino": openvino, "ctranslate2": ctranslate2, "llama.cpp": llama_cpp}


def serve(folder: str, engine: str, precision: str) -> None:
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # The engines print.
        generate = ENGINES[engine](Path(folder), precision)
        for line in sys.stdin:
            answers = generate([Item(*item) for item in json.loads(line)])
            print(json.dumps(answers), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
