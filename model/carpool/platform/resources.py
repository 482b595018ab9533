"""The cores and memory that this process may really use, inside a container too."""

import ctypes
import gc
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# psutil is imported where it is used: the GPU path has no need of it.


_CGROUP_ROOT = Path("/sys/fs/cgroup")
# Limit, usage, and the line of memory.stat for page cache, which the kernel gives back on demand.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_SAMPLE_SECONDS = 0.005


def cores() -> int:
    import psutil

    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for folder in _cgroups(""):
        with suppress(OSError, ValueError):
            quota, period = (folder / "cpu.max").read_text().split()
            counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def free_memory() -> int:
    import psutil

    free = [int(psutil.virtual_memory().available)]
    for controller, (limit, usage, page_cache) in _MEMORY_FILES.items():
        for folder in _cgroups(controller):
            with suppress(OSError, ValueError, KeyError):
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(stats[page_cache])
                free.append(int((folder / limit).read_text()) - used)
    return max(0, min(free))


def resident_memory(work: Callable[[], object]) -> tuple[int, int]:
    """This process's resident bytes before `work`, and the most during it."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(_SAMPLE_SECONDS):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return before, max(peak, process.memory_info().rss)


def give_back_freed_memory() -> None:
    """glibc keeps what loading has freed, and it would count as used."""
    gc.collect()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit. "" is cgroup v2."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                return [_CGROUP_ROOT / controller / folder for folder in (own, *own.parents)]
    return []
