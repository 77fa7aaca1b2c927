"""Captures passes as CUDA graphs."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from specfleet_workers.engine.backends.cuda.tiers import Forward


def capturer(device: torch.device) -> Callable[[Forward], Forward]:
    """Its graphs share their memory, so only one may run at a time. A CPU captures nothing."""
    if device.type != "cuda":
        return lambda forward: forward
    gc.collect()  # an old graph that was collected during a capture would spoil it
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(forward: Forward) -> Forward:
        torch.cuda.synchronize(device)
        # Our own context restores the stream when capturing fails, which torch's does not.
        with torch.cuda.stream(stream):
            forward()  # compiles kernels, and lets libraries take their workspaces
            with _refusing_waits():
                forward()
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog calls CUDA from another thread, which would spoil a global capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A pass that waits for the device, as some mixtures of experts do, cannot be captured.

    Finding that out beforehand leaves no half-made capture behind.
    """
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
