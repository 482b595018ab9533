"""Keeps Python's garbage collector away from objects that are known to be no garbage."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A pass of 256 rows has a few thousand objects alive at once, and all are gone when it ends.
_YOUNG_OBJECTS = 10_000

_lock = threading.Lock()
_num_pausing = 0
_was_enabled = True


def spare_passes_from_collection() -> None:
    """For a process that only serves. By default, a pass's objects would set off full walks."""
    gc.set_threshold(_YOUNG_OBJECTS)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Threads may overlap here, and the collector is back as it was when the last one leaves."""
    global _num_pausing, _was_enabled
    with _lock:
        if not _num_pausing:
            _was_enabled = gc.isenabled()
            gc.disable()
        _num_pausing += 1
    try:
        yield
    finally:
        with _lock:
            _num_pausing -= 1
            if not _num_pausing and _was_enabled:
                gc.enable()
