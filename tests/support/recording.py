"""A CUDA graph's rules on a CPU: a replay repeats the operations, and none of the Python."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These read a value on the host, take a shape from one, or bring one in from the host.
UNCAPTURABLE = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh)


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

    def replay(self):
        for operation, args, kwargs, output in self.steps:
            fresh = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(output), tree_leaves(fresh), strict=True):
                if old.data_ptr() != new.data_ptr():  # neither a view nor written in place
                    old.copy_(new)


def capture(forward):
    from specfleet_workers.engine.backends.cuda.kernel import AttentionKernel

    recording = Recording()
    launch = AttentionKernel.__call__

    def launch_as_one_step(*args):
        with _disable_current_modes():
            return recording.add(launch, args, {})

    with patch.object(AttentionKernel, "__call__", launch_as_one_step), recording:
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
