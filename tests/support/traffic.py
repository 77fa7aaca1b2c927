"""Counts what a worker asks of a GPU. The meta device stands in for one, and holds no values."""

import warnings
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.recording import WITHOUT_A_LAUNCH


class Waits(TorchFunctionMode):
    """Counts what would wait for the device."""

    def __init__(self, byte):
        super().__init__()
        self.count = 0
        self._byte = byte  # what comes down in place of values

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        is_on_device = bool(args) and isinstance(args[0], Tensor) and args[0].is_meta
        if name == "cpu" and is_on_device:
            self.count += 1
            return torch.full_like(args[0], self._byte, device="cpu")
        output = function(*args, **kwargs)  # reading a value raises
        if name in ("__getitem__", "__setitem__") and is_on_device:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            self.count += any(isinstance(part, list) for part in index)
        elif isinstance(output, Tensor) and output.is_meta:
            self.count += name in ("tensor", "new_tensor", "as_tensor")
        on_host = [x for x in tree_leaves(args) if isinstance(x, Tensor) and not x.is_meta]
        if on_host and (is_on_device or getattr(output, "is_meta", False)):
            self.count += not kwargs.get("non_blocking")
        return output


class Traffic(TorchDispatchMode):
    """Counts uploads, replays of graphs, and the launches outside those. No kernel is run."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        if any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(output)):
            if operation.overloadpacket is torch.ops.aten._to_copy and not args[0].is_meta:
                self.counts["uploads"] += 1
            elif not (operation.is_view or operation.overloadpacket in WITHOUT_A_LAUNCH):
                self.counts["launches"] += 1
        return output

    def capture(self, forward):
        output = forward()

        def replay():
            self.counts["graphs"] += 1
            return output

        return replay

    @contextmanager
    def without_kernels(self):
        from triton.runtime.interpreter import InterpretedFunction

        def launch(*_, **__):
            self.counts["launches"] += 1

        with patch.object(InterpretedFunction, "run", launch):
            yield

    def of_step(self, harness, byte):
        """Gives the counts of the scheduler's next step, with its waits."""
        self.counts.clear()
        with Waits(byte) as waits, self:
            harness.scheduler.step()
        return {"waits": waits.count, **self.counts}


def count_cuda_waits(run):
    """Counts the waits for a real card, as CUDA itself reports them."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(w.message) for w in caught)
