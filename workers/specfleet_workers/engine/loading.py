"""From a model's name to an engine."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog
import torch

from specfleet_common.errors import FatalError
from specfleet_common.model.card import ModelCard, explain_failure, load_card
from specfleet_common.model.families import head_dim, layer_windows
from specfleet_common.protocol.tuning import Tuning
from specfleet_common.settings import TargetSettings, WorkerSettings
from specfleet_workers.engine.backends.cuda.choice import tune, wants_tuning
from specfleet_workers.engine.backends.native.decoder import NativeDecoder, can_run_natively
from specfleet_workers.engine.backends.probe import candidates, rank_kernels
from specfleet_workers.engine.cache.kv_cache import KVShape
from specfleet_workers.engine.cache.memory import allocate_cache
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.models.fused import FusedDecoder, can_fuse
from specfleet_workers.engine.models.stock import StockDecoder
from specfleet_workers.engine.parallel.leader import Followers
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.parallel.sharding import check_split, num_head_parts, shard
from specfleet_workers.engine.weights.checkpoint import fingerprint_of, read_checkpoint
from specfleet_workers.engine.weights.packing import Packer, matrices
from specfleet_workers.engine.weights.progress import Progress

# Ranks cannot halve a pass that runs out of memory, so theirs stay small. More rows gain little.
_MAX_PARALLEL_ROWS = 512

log = structlog.get_logger()


def load_engine(card: ModelCard, settings: WorkerSettings, *, drafter: bool) -> Engine:
    """A drafter only guesses, so it may take lossy kernels."""
    num_ranks = settings.tensor_parallel if isinstance(settings, TargetSettings) else 1
    device = _use_device(settings.device, 0, num_ranks)
    if settings.threads or num_ranks > 1:
        torch.set_num_threads(max(1, (settings.threads or torch.get_num_threads()) // num_ranks))
    log.info("loading", model=settings.model_name, device=str(device))
    with explain_failure(settings.model_name):
        model = read_checkpoint(settings)
        if isinstance(settings, TargetSettings) and num_ranks > 1:
            engine = _lead(model, card, settings, device)
        else:
            engine = _build(model, card, settings, device, Ranks(), drafter=drafter)
    if engine.max_context < card.max_context:
        log.warning(
            "the KV cache limits the context; raise kv_cache_gb for more",
            max_context=engine.max_context,
            model_context=card.max_context,
        )
    return engine


def load_follower(settings: TargetSettings, rank: int, folder: Path) -> Engine:
    """Here `threads` are this rank's own."""
    device = _use_device(settings.device, rank, settings.tensor_parallel)
    torch.set_num_threads(settings.threads or 1)
    (ranks := Ranks()).join(rank, settings.tensor_parallel, folder, device, check=lambda: None)
    card = load_card(settings)
    if card.config.base_model_ep_plan:
        ranks.wait_for_turn()  # transformers reads all experts into memory, where it maps the rest
    return _build(read_checkpoint(settings), card, settings, device, ranks, drafter=False)


def _lead(model: Any, card: ModelCard, settings: TargetSettings, device: torch.device) -> Engine:
    check_split(model, settings.tensor_parallel)
    followers = Followers(settings.model_copy(update={"threads": torch.get_num_threads()}))
    try:
        (ranks := Ranks()).join(
            0, settings.tensor_parallel, followers.folder, device, followers.check
        )
        engine = _build(model, card, settings, device, ranks, drafter=False)
    except BaseException:
        followers.close()
        followers.check()  # the cause, if it was theirs
        raise
    decoder = followers.leading(engine.decoder)
    return replace(engine, decoder=decoder, followers=followers, max_rows=_MAX_PARALLEL_ROWS)


@torch.no_grad()
def _build(
    model: Any,
    card: ModelCard,
    settings: WorkerSettings,
    device: torch.device,
    ranks: Ranks,
    *,
    drafter: bool,
) -> Engine:
    """The model's weights are spent."""
    config, dtype = card.config, _dtype(settings.dtype, device, model.dtype)
    fingerprint = fingerprint_of(model, device, dtype)
    joins = shard(model, ranks) if ranks.size > 1 else {}
    head_parts, is_tuned = num_head_parts(model, ranks.size), wants_tuning(settings, device)
    num_weights = sum(module.weight.numel() for module in matrices(model).values())
    kernels = candidates(device, dtype, lossy=drafter)
    kernels = rank_kernels(kernels, settings.kernel, dtype, config.hidden_size, num_weights)
    # The native decoder has its own attention, and nothing between its layers.
    is_native = kernels[0].name == "native" and can_run_natively(config)
    is_native &= ranks.size == 1 and not is_tuned
    kind = NativeDecoder if is_native else FusedDecoder if can_fuse(config) else StockDecoder
    with closing(Progress(settings.model_name, num_weights, is_shown=not ranks.rank)) as progress:
        decoder = kind(model, packer := Packer(model, kernels, device, dtype, progress, joins))
    ranks.end_turn()

    num_kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads) // head_parts
    shape = KVShape(config.num_hidden_layers, num_kv_heads, head_dim(config), dtype, is_native)
    cache = allocate_cache(settings, shape, card.max_context, device, ranks, drafter=drafter)
    engine = Engine(
        decoder=decoder,
        cache=cache,
        windows=layer_windows(config),
        vocab_size=card.vocab_size,
        max_context=min(card.max_context, cache.capacity),
        kernel=packer.kernel_names,
        fingerprint=fingerprint,
        tuning=Tuning(tensor_parallel=ranks.size),
    )
    num_heads = config.num_attention_heads // head_parts
    return tune(engine, settings, num_heads, ranks) if is_tuned else engine


def _use_device(name: str, rank: int, num_ranks: int) -> torch.device:
    """The ranks take the named GPU and those after it."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    first, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if first + num_ranks > count:
        wanted = f"the device {name} is" if num_ranks == 1 else f"{num_ranks} GPUs from {name} are"
        raise FatalError(f"{wanted} not available: torch {torch.__version__} sees {count} GPUs")
    device = torch.device("cuda", first + rank)
    torch.cuda.set_device(device)  # Triton and graphs work on the current one
    # On some cards torch prefers cuDNN's attention, which plans anew for every number of keys.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def _dtype(name: str, device: torch.device, checkpoint: torch.dtype) -> torch.dtype:
    if name == "auto":
        # 16-bit activations would flip near ties with the shape of the batch.
        return torch.float32 if device.type == "cpu" else checkpoint
    dtype: torch.dtype = getattr(torch, name)
    return dtype
