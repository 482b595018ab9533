"""A CUDA graph's behaviour on a CPU: what ran once is run again, on the same memory.

None of the model's Python runs at a replay, so a tensor that was replaced and not refilled is
noticed here as it would be on a GPU.
"""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        run = partial(operation, *args, **kwargs or {})
        recorded = run()
        assert not isinstance(recorded, bool | int | float), f"{operation} inside a capture"

        def again():
            for old, new in zip(tree_leaves(recorded), tree_leaves(run()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._steps.append(again)
        return recorded

    def record(self, run):
        launch = InterpretedFunction.run

        def note_launch(*args, **options):  # Like a capture, it runs nothing.
            self._steps.append(partial(launch, *args, **options))

        with patch.object(InterpretedFunction, "run", note_launch), self:
            run()
        return self.replay

    def replay(self):
        with _disable_current_modes():
            for step in self._steps:
                step()


def capturer(device):
    return lambda run: Tape().record(run)
