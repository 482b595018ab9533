"""The stages of `make gpu-check`. Each is a function from a `Trial` to its figures."""

import gc
import random
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from gpu.checkpoints import save_random
from gpu.driving import load_engine, the_device


class NotRun(Exception):
    """The machine lacks something that the stage needs. The message says what."""


@dataclass(frozen=True)
class Trial:
    """The model that stages measure, and where they keep their files."""

    shape: dict
    models: Path
    results: Path
    repeats: int = 20
    copies: int = 1000
    kv_cache_mb: int | None = None

    def checkpoint(self, name="llama", model_type="llama", dtype=torch.bfloat16, **shape):
        """Writing it takes a while, so later stages use the same one."""
        folder = self.models / name
        if not folder.exists():
            unfinished = self.models / f"{name}.part"
            save_random(unfinished, model_type, dtype, the_device(), **shape or self.shape)
            unfinished.rename(folder)
        return str(folder)

    def engine(self, **settings):
        """A random model repeats itself, which would flatter speculation."""
        folder = self.checkpoint()
        gc.collect()
        torch.cuda.empty_cache()
        return load_engine(folder, speculation=False, kv_cache_mb=self.kv_cache_mb, **settings)

    def prompts(self, count, length, seed=0):
        choose = random.Random(f"{count} {length} {seed}").choices
        return [choose(range(1, self.shape["vocab_size"]), k=length) for _ in range(count)]

    def milliseconds(self, run):
        """The mean time of a call, once it is warm."""
        run()
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(self.repeats):
            run()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - started) / self.repeats


def need(*modules):
    if missing := [name for name in modules if not find_spec(name)]:
        raise NotRun(f"it needs {', '.join(missing)}")
