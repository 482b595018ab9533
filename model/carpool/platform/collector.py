"""Keeps Python's garbage collector away from objects that are known to be no garbage."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_num_pausing = 0
_was_enabled = True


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
