"""A CUDA graph's rules on a CPU: a replay repeats the operations, and none of the Python."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These read a value on the host, take a shape from one, or bring one in from the host.
UNCAPTURABLE = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh)


# These only take memory, or look at it another way.
WITHOUT_A_LAUNCH = (aten.empty, aten.new_empty, aten.empty_like, aten._unsafe_view)


class Recording(TorchDispatchMode):
    """The torch operations of one pass, which `replay` repeats on the same memory."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in UNCAPTURABLE:
            raise RuntimeError(f"{operation} cannot be captured")
        return self.add(operation, args, kwargs or {})

    def add(self, operation, args, kwargs):
        self.steps.append((operation, args, kwargs, output := operation(*args, **kwargs)))
        return output

    @property
    def launches(self):
        """The name of each step that a GPU would have to run."""
        return [
            operation.__name__
            for operation, *_ in self.steps
            if not getattr(operation, "is_view", False)
            and getattr(operation, "overloadpacket", None) not in WITHOUT_A_LAUNCH
        ]

    def replay(self):
        for operation, args, kwargs, output in self.steps:
            fresh = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(output), tree_leaves(fresh), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():  # not a view, or in place
                    old.copy_(new)


@contextmanager
def recorded():
    """Gives a `Recording` of all within it, where an interpreted Triton kernel is one step."""
    from triton.runtime.interpreter import InterpretedFunction

    recording = Recording()
    run = InterpretedFunction.run

    def run_as_one_step(kernel, *args, **kwargs):
        launch = partial(run, kernel)
        launch.__name__ = kernel.fn.__name__
        with _disable_current_modes():
            recording.add(launch, args, kwargs)

    with patch.object(InterpretedFunction, "run", run_as_one_step), recording:
        yield recording


def capture(forward):
    with recorded() as recording:
        output = forward()

    def replay():
        recording.replay()
        return output

    return replay


@contextmanager
def graphs_on(device):
    """Engines that are loaded within it capture their tiers, even on a CPU.

    Give them the portable kernel: the native one runs outside torch, unseen.
    """
    if device == "cpu":
        with patch("specfleet_workers.engine.backends.cuda.tuning.capturer", return_value=capture):
            yield
    else:
        yield
