"""A quicker start for the processes that Carpool owns. `python -m` it to run a module so."""

import atexit
import gc
import runpy
import sys
from importlib import import_module


def preload() -> None:
    """These imports make a million objects that all stay, and the collector would keep walking
    them: during the import, and later in the middle of passes.
    """
    if "transformers.modeling_utils" not in sys.modules:
        gc.disable()
        try:
            import_module("transformers.modeling_utils")
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or Triton's bindings report leaks.
        finally:
            gc.enable()


if __name__ == "__main__":
    preload()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
