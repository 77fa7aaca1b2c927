"""The one interface to the backends, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from specfleet_common.model.families import num_kv_heads
from specfleet_common.settings import DraftSettings, WorkerSettings
from specfleet_workers.engine.backends.cuda.tuning import tune, wants_tuning
from specfleet_workers.engine.backends.native.decoder import NativeDecoder, can_run_natively
from specfleet_workers.engine.backends.native.matrix import NATIVE, NATIVE_INT8
from specfleet_workers.engine.backends.probe import rank_kernels
from specfleet_workers.engine.backends.torch.kernels import FP16, INT8, ONEDNN, PORTABLE
from specfleet_workers.engine.batch import Model
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.weights.packing import LinearKernel
from specfleet_workers.engine.weights.source import WeightSource, matrix_sizes


@dataclass(frozen=True)
class Backend:
    """A way to run passes: the kernels that pack the weights, and the decoder that runs them.

    `start` comes last, once the weights are packed and the cache has taken what they left. It is
    given an engine on torch's portable decoder, and puts the backend's decoder in its place.
    """

    dtype: torch.dtype  # of the activations and the KV
    kernels: list[LinearKernel]  # best first; the last holds any matrix
    start: Callable[[Engine, Model], Engine] = lambda base, model: base
    transposed_keys: bool = False


def choose_backend(source: WeightSource, settings: WorkerSettings, ranks: Ranks) -> Backend:
    """Probes the kernels, and takes the first backend that applies: cuda, native or torch."""
    config = source.skeleton.config
    is_cpu = ranks.device.type == "cpu"
    # 16-bit activations would flip near ties with the shape of the batch.
    default = torch.float32 if is_cpu else source.dtype
    dtype = default if settings.dtype == "auto" else getattr(torch, settings.dtype)
    kernels = _cpu_kernels(settings, dtype) if is_cpu else [PORTABLE]
    num_weights = sum(matrix_sizes(source).values())
    kernels = rank_kernels(kernels, settings.kernel, dtype, config.hidden_size, num_weights)
    if wants_tuning(settings, ranks.device):
        group = config.num_attention_heads // num_kv_heads(config)
        return Backend(dtype, kernels, partial(tune, settings=settings, ranks=ranks, group=group))
    # The native decoder has no place between its layers for the ranks' sums.
    if kernels[0].name == "native" and ranks.size == 1 and can_run_natively(config):
        return Backend(dtype, kernels, _start_native, transposed_keys=True)
    return Backend(dtype, kernels)


def _cpu_kernels(settings: WorkerSettings, dtype: torch.dtype) -> list[LinearKernel]:
    if dtype != torch.float32:
        return [ONEDNN, PORTABLE]
    # A drafter only guesses, so it may take lossy kernels.
    smallest = [NATIVE_INT8, INT8] if isinstance(settings, DraftSettings) else [NATIVE]
    return [*smallest, FP16, ONEDNN, PORTABLE]


def _start_native(base: Engine, model: Model) -> Engine:
    return replace(base, decoder=NativeDecoder(model, base.cache))
