"""Imports torch and transformers quickly, in the processes that Carpool owns.

`python -m carpool.platform.imports MODULE` does that and then runs MODULE.
"""

import atexit
import gc
import runpy
import sys
from importlib import import_module


def preload() -> None:
    """Imports transformers with the garbage collector off, and then freezes what it made.

    The import makes a million objects that all stay. The collector would keep walking them, during
    the import and later in the middle of passes.
    """
    if "transformers.modeling_utils" not in sys.modules:
        gc.disable()
        try:
            import_module("transformers.modeling_utils")
            gc.freeze()
            atexit.register(gc.unfreeze)  # Otherwise Triton's bindings report leaks.
        finally:
            gc.enable()


if __name__ == "__main__":
    preload()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
