"""Captures passes as CUDA graphs."""

import gc
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]  # gives a replay of the pass


def capturer(device: torch.device) -> Capture:
    """Makes a `Capture` for the device. On a CPU it captures nothing.

    Its graphs share their memory, so only one may run at a time.
    """
    if device.type != "cuda":
        return lambda forward: forward
    gc.collect()  # an old graph that was collected during a capture would spoil it
    stream = torch.cuda.Stream(device)
    pool = torch.cuda.graph_pool_handle()

    def capture(forward: Forward) -> Forward:
        torch.cuda.synchronize(device)
        # This context restores the stream when capturing fails, which torch's does not.
        with torch.cuda.stream(stream):
            forward()  # compiles kernels, and lets libraries take their workspaces
            _refuse_waits(forward)
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog calls CUDA from another thread, which would spoil a global capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


def _refuse_waits(forward: Forward) -> None:
    """Runs a pass, and raises if it waits for the device, as some mixtures of experts do.

    Such a pass cannot be captured. Finding that out first leaves no half-made capture behind.
    """
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        forward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
