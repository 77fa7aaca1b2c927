"""The one interface to the backends, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import structlog
import torch

from specfleet_common.errors import FatalError
from specfleet_common.model.families import can_fuse
from specfleet_common.settings import DraftSettings, WorkerSettings
from specfleet_workers.engine.backends.cuda import same_bits
from specfleet_workers.engine.backends.cuda.matrix import Matmuls
from specfleet_workers.engine.backends.cuda.tuning import tune, wants_tuning
from specfleet_workers.engine.backends.native.decoder import NativeDecoder
from specfleet_workers.engine.backends.native.library import has_library, library
from specfleet_workers.engine.backends.native.matrix import NATIVE
from specfleet_workers.engine.backends.native.model import can_run_natively, write_model
from specfleet_workers.engine.backends.probe import working_kernels
from specfleet_workers.engine.backends.torch.attention import PortableDecoder
from specfleet_workers.engine.backends.torch.kernels import FP16, INT8, ONEDNN, PORTABLE
from specfleet_workers.engine.batch import MakeDecoder, Taps
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.models.fused import FusedModel
from specfleet_workers.engine.models.stock import StockModel
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.parallel.sharding import num_head_parts
from specfleet_workers.engine.weights.experts import split_experts
from specfleet_workers.engine.weights.packing import LinearKernel, Packer
from specfleet_workers.engine.weights.source import WeightSource, is_quantised

log = structlog.get_logger()


def _pack_for_torch(packer: Packer, taps: Taps) -> MakeDecoder:
    model = (FusedModel if can_fuse(packer.source.skeleton.config) else StockModel)(packer, taps)
    return lambda cache: PortableDecoder(model)


def _pack_natively(packer: Packer, taps: Taps) -> MakeDecoder:
    packer.source = split_experts(packer.source)
    return partial(NativeDecoder, write_model(packer, taps))


@dataclass(frozen=True)
class Backend:
    """A way to run passes: the kernels that hold the weights, and the decoder that runs them."""

    dtype: torch.dtype  # of the activations
    kv_dtype: torch.dtype
    kernels: list[LinearKernel]  # best first; the last holds any matrix
    pack: Callable[[Packer, Taps], MakeDecoder] = _pack_for_torch
    tune: Callable[[Engine], Engine] = lambda engine: engine  # may put in a faster decoder
    transposed_keys: bool = False


def has_integer_kernels(settings: WorkerSettings, device: torch.device) -> bool:
    """Tells whether quantised matrices would be multiplied as they are, without being widened."""
    is_allowed = settings.kernel in ("auto", "native") and settings.dtype in ("auto", "float32")
    return device.type == "cpu" and is_allowed and has_library()


def has_fast_native_kernels(settings: WorkerSettings, device: torch.device) -> bool:
    """Tells whether ours beat torch's, so that a dense model would also gain by quantising."""
    return has_integer_kernels(settings, device) and not library().emulates_fma()


def choose_backend(source: WeightSource, settings: WorkerSettings, ranks: Ranks) -> Backend:
    """Chooses the kernels, and takes the first backend that applies: cuda, native or torch."""
    device = ranks.device
    # On a CPU, 16-bit activations would flip near ties with the shape of the batch.
    dtype = _named(settings.dtype, torch.float32 if device.type == "cpu" else source.dtype)
    if not same_bits.wants_triton(settings, device):
        kernels = _choose_kernels(source, settings, device, dtype)
        return _backend_for(kernels, source, settings, ranks, dtype)
    matmuls = Matmuls()
    takes_dense = same_bits.takes_dense(settings, device, dtype, source.skeleton)
    kernels = [matmuls.linear_kernel(takes_dense=takes_dense), PORTABLE]
    backend = _backend_for(kernels, source, settings, ranks, dtype)
    tuning = partial(
        same_bits.tune_in_order,
        tune=backend.tune,
        matmuls=matmuls,
        model=source.skeleton,
        settings=settings,
        ranks=ranks,
    )
    return replace(backend, tune=tuning)


def _backend_for(
    kernels: list[LinearKernel],
    source: WeightSource,
    settings: WorkerSettings,
    ranks: Ranks,
    dtype: torch.dtype,
) -> Backend:
    config = source.skeleton.config
    kv_dtype = _named(settings.kv_dtype, dtype)
    if wants_tuning(settings, ranks.device):
        if kv_dtype == dtype:
            num_heads = config.num_attention_heads // num_head_parts(source, ranks.size)
            tuning = partial(tune, settings=settings, ranks=ranks, num_heads=num_heads)
            return Backend(dtype, kv_dtype, kernels, tune=tuning)
        log.warning(f"switching off paged attention and graphs, which need their KV in {dtype}")
    # The native decoder has no place between its layers for the ranks' sums.
    if kernels[0] is NATIVE and ranks.size == 1 and can_run_natively(config):
        kv_dtype = _named(settings.kv_dtype, torch.float16 if is_quantised(source) else dtype)
        return Backend(dtype, kv_dtype, kernels, _pack_natively, transposed_keys=True)
    return Backend(dtype, kv_dtype, kernels)


def _named(name: str, default: torch.dtype) -> torch.dtype:
    return default if name == "auto" else getattr(torch, name)


def _choose_kernels(
    source: WeightSource, settings: WorkerSettings, device: torch.device, dtype: torch.dtype
) -> list[LinearKernel]:
    if is_quantised(source) and has_integer_kernels(settings, device):
        return [NATIVE]
    if is_quantised(source) and settings.kernel not in ("auto", "native", "portable"):
        raise FatalError(
            f"the {settings.kernel} kernel takes only dense weights; "
            "quantised ones run on native, triton or portable"
        )
    if device.type != "cpu" or is_quantised(source):
        kernels = [PORTABLE]
    elif dtype != torch.float32:
        kernels = [ONEDNN, PORTABLE]
    else:
        # A drafter only guesses, so it may take a lossy kernel.
        is_auto = isinstance(settings, DraftSettings) and settings.quantize == "auto"
        lossy = [INT8] if is_auto or settings.kernel == "int8" else []
        kernels = [*lossy, FP16, ONEDNN, PORTABLE]
        if settings.kernel == "native" or has_fast_native_kernels(settings, device):
            kernels.insert(0, NATIVE)
    return working_kernels(kernels, settings.kernel, dtype, source.skeleton.config.hidden_size)
