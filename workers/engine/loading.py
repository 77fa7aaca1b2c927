"""From a model's name to an engine."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psutil
import structlog
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from common.errors import FatalError
from common.families import head_dim, layer_windows
from common.model_card import ModelCard, explain_failure
from common.settings import WorkerSettings
from workers.engine.attention import ATTENTION
from workers.engine.batch import Batch
from workers.engine.engine import Engine
from workers.engine.fused import FusedDecoder, can_fuse
from workers.engine.kv_cache import KVCache, KVShape
from workers.engine.native.decoder import NativeDecoder, can_run_natively
from workers.engine.packing import Packer, matrices
from workers.engine.pages import PAGE_SIZE, Pages, pages_for
from workers.engine.probe import candidates, rank_kernels
from workers.engine.progress import Progress
from workers.engine.stock import StockDecoder

GB = 10**9
MAX_DEFAULT_CPU_KV_BYTES = 4 * GB
# More than an orchestrator's running requests can fill is of no use.
_MAX_CONTEXTS = 256

log = structlog.get_logger()


def load_engine(card: ModelCard, settings: WorkerSettings, *, drafter: bool) -> Engine:
    """A drafter only guesses, so it may take lossy kernels."""
    name, config = settings.model_name, card.config
    device = _device(settings.device)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    log.info("loading", model=name, device=str(device))
    with explain_failure(name), torch.no_grad():
        model = _read_checkpoint(settings)
        dtype = _dtype(settings.dtype, device, model.dtype)
        fingerprint = _fingerprint(model, device, dtype)
        num_weights = sum(module.weight.numel() for module in matrices(model).values())
        kernels = candidates(device, dtype, lossy=drafter)
        kernels = rank_kernels(kernels, settings.kernel, dtype, config.hidden_size, num_weights)
        with closing(Progress(name, num_weights)) as progress:
            packer = Packer(model, kernels, device, dtype, progress)
            decoder: Callable[[Batch], torch.Tensor]
            if is_native := kernels[0].name == "native" and can_run_natively(config):
                decoder = NativeDecoder(model, packer)
            elif drafter and can_fuse(config):
                decoder = FusedDecoder(model, packer)
            else:
                decoder = StockDecoder(model, packer)
        del model
        shape = _kv_shape(config, dtype, turns_keys=is_native)
        cache = _allocate_cache(card, settings, shape, device, share=0.15 if drafter else 0.5)
    if cache.capacity < card.max_context:
        log.warning(
            "the KV cache limits the context; raise kv_cache_gb for more",
            max_context=cache.capacity,
            model_context=card.max_context,
        )
    return Engine(
        decoder=decoder,
        cache=cache,
        windows=layer_windows(config),
        device=device,
        vocab_size=card.vocab_size,
        max_context=min(card.max_context, cache.capacity),
        kernel=packer.kernel_names,
        fingerprint=fingerprint,
    )


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise FatalError(
            f"the device {name} is not available: torch {torch.__version__} sees {count} GPUs"
        )
    return device


def _dtype(name: str, device: torch.device, checkpoint: torch.dtype) -> torch.dtype:
    if name == "auto":
        # 16-bit activations would flip near ties with the shape of the batch.
        return torch.float32 if device.type == "cpu" else checkpoint
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _read_checkpoint(settings: WorkerSettings) -> Any:
    """In its own dtype and on the CPU, where the weights are mapped rather than read."""
    with _only_download_bars():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            settings.model_name,
            revision=settings.revision,
            dtype="auto",
            attn_implementation=ATTENTION,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers.
        raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    return model.eval()


@contextmanager
def _only_download_bars() -> Iterator[None]:
    """transformers' own bar counts the mapping, which takes no time. The hub's bars stay."""
    previous = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


def _fingerprint(model: Any, device: torch.device, dtype: torch.dtype) -> str:
    """Samples every tensor, which tells checkpoints apart without reading them whole."""
    digest = hashlib.sha256(f"{device.type} {dtype}".encode())
    for _, parameter in sorted(model.named_parameters()):
        middle = parameter.numel() // 2
        digest.update(str(parameter.flatten()[middle : middle + 256].tolist()).encode())
    return digest.hexdigest()[:16]


def _kv_shape(config: Any, dtype: torch.dtype, *, turns_keys: bool) -> KVShape:
    num_kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    return KVShape(config.num_hidden_layers, num_kv_heads, head_dim(config), dtype, turns_keys)


def _allocate_cache(
    card: ModelCard, settings: WorkerSettings, shape: KVShape, device: torch.device, share: float
) -> KVCache:
    page_bytes = PAGE_SIZE * shape.bytes_per_token
    if settings.kv_cache_gb is not None:
        num_pages = int(settings.kv_cache_gb * GB / page_bytes)
    else:
        budget = share * _free_bytes(device)
        if device.type == "cpu":
            budget = min(budget, MAX_DEFAULT_CPU_KV_BYTES)
        num_pages = min(int(budget / page_bytes), _MAX_CONTEXTS * pages_for(card.max_context))
    if num_pages < 1:
        raise ValueError(f"its KV cache needs a kv_cache_gb of at least {page_bytes / GB:.2g}")
    pages = Pages(num_pages, settings.prefix_cache, needs_runs=not shape.turns_keys)
    return KVCache(shape, pages, device)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return free  # no container, or one without a limit
    return min(free, limit - int(psutil.Process().memory_info().rss))
