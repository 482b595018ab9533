"""Compiles the kernels once for each kind of CPU, and loads them."""

import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch

from carpool.platform.cache import cache_folder

log = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("kernels.cpp")
FLAGS = ["-std=c++17", "-O3", "-fopenmp", "-fno-trapping-math", "-fno-math-errno"]
FLAGS += ["-ffp-contract=fast", "-shared", "-fPIC"]
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")
TARGETS = {"AVX2": _AVX2, "AVX512": _AVX512, "VNNI": (*_AVX512, "-mavx512vnni")}


@cache
def target() -> str | None:
    capability = torch.backends.cpu.get_cpu_capability()
    if sys.platform != "linux" or capability not in TARGETS:
        return None
    has_vnni = capability == "AVX512" and "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    return "VNNI" if has_vnni else capability


def why_not(dtype: torch.dtype) -> str | None:
    if dtype != torch.float32:
        return "they compute in float32"
    if not target():
        return "they are for Linux on a CPU with AVX2"
    try:
        kernels()
    except (OSError, subprocess.SubprocessError) as error:
        return f"they could not be compiled ({error}); they need g++ 11 or later"
    return None


@cache
def kernels() -> ctypes.CDLL:
    flags = [*FLAGS, *TARGETS[str(target())]]
    sources = [path.read_bytes() for path in (SOURCE, *sorted(SOURCE.parent.glob("*.h")))]
    name = hashlib.sha256(repr((flags, sources)).encode()).hexdigest()[:16]
    kept = cache_folder() / "kernels" / f"{name}.so"
    try:
        library = ctypes.CDLL(str(kept))
    except OSError:
        library = _compile(flags, kept)
    library.linear.argtypes = [c_void_p] * 4 + [c_int64] * 2
    library.attention_half.argtypes = [c_void_p] * 4
    library.mlp_half.argtypes = [c_void_p] * 2
    library.gelu.argtypes = [c_void_p] * 2 + [c_int64] * 2
    library.draw_tokens.argtypes = [c_void_p] * 3 + [c_int64] * 3
    return library


def _compile(flags: list[str], kept: Path) -> ctypes.CDLL:
    log.info("Compiling the CPU kernels, once")
    with tempfile.TemporaryDirectory() as scratch:
        built = f"{scratch}/kernels.so"
        subprocess.run(["g++", *flags, SOURCE, "-o", built], check=True, capture_output=True)
        with suppress(OSError):  # With nowhere to keep it, the next start compiles again.
            kept.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copy(built, kept.with_suffix(f".{os.getpid()}"))).replace(kept)
        return ctypes.CDLL(built)
