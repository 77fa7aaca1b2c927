"""From a model's name to an engine."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog
import torch

from specfleet_common.errors import FatalError
from specfleet_common.model.card import ModelCard, explain_failure, load_card
from specfleet_common.model.families import can_fuse, layer_states
from specfleet_common.protocol.tuning import Tuning
from specfleet_common.settings import TargetSettings, WorkerSettings
from specfleet_workers.engine.backends.backend import choose_backend
from specfleet_workers.engine.backends.torch.attention import run_portably
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.memory import count_pages
from specfleet_workers.engine.cache.pages import Pages
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.models.fused import FusedModel
from specfleet_workers.engine.models.stock import ATTENTION, StockModel
from specfleet_workers.engine.parallel.leader import Followers
from specfleet_workers.engine.parallel.ranks import Ranks, join_ranks
from specfleet_workers.engine.parallel.sharding import check_split, num_head_parts, shard
from specfleet_workers.engine.weights.checkpoint import CheckpointSource
from specfleet_workers.engine.weights.packing import Packer
from specfleet_workers.engine.weights.progress import LoadingProgress
from specfleet_workers.engine.weights.source import WeightSource, matrix_sizes

# Ranks cannot halve a pass that runs out of memory, so theirs stay small. More rows gain little.
_MAX_PARALLEL_ROWS = 512

log = structlog.get_logger()


def load_engine(card: ModelCard, settings: WorkerSettings) -> Engine:
    """Loads the model on its device, or devices. The class of `settings` tells the role."""
    num_ranks = settings.tensor_parallel if isinstance(settings, TargetSettings) else 1
    device = _use_device(settings.device, 0, num_ranks)
    if settings.threads or num_ranks > 1:
        torch.set_num_threads(max(1, (settings.threads or torch.get_num_threads()) // num_ranks))
    log.info("loading", model=settings.model_name, device=str(device))
    with explain_failure(settings.model_name):
        source = CheckpointSource(settings, ATTENTION)
        if isinstance(settings, TargetSettings) and num_ranks > 1:
            engine = _lead(source, card, settings, device)
        else:
            engine = _build(source, card, settings, Ranks(device))
    if engine.max_context < card.max_context:
        log.warning(
            "the KV cache limits the context; raise kv_cache_gb for more",
            max_context=engine.max_context,
            model_context=card.max_context,
        )
    return engine


def load_follower(settings: TargetSettings, rank: int, folder: Path) -> Engine:
    """Loads a follower's part of the model. Here `settings.threads` are for this rank alone."""
    device = _use_device(settings.device, rank, settings.tensor_parallel)
    torch.set_num_threads(settings.threads or 1)
    ranks = join_ranks(rank, settings.tensor_parallel, folder, device, check=lambda: None)
    card = load_card(settings)
    if card.config.base_model_ep_plan:
        ranks.wait_for_turn()  # transformers reads all experts into memory, where it maps the rest
    return _build(CheckpointSource(settings, ATTENTION), card, settings, ranks)


def _lead(
    source: WeightSource, card: ModelCard, settings: TargetSettings, device: torch.device
) -> Engine:
    """Starts the followers, and builds rank 0's engine while they build theirs."""
    check_split(source, settings.tensor_parallel)
    followers = Followers(settings.model_copy(update={"threads": torch.get_num_threads()}))
    try:
        ranks = join_ranks(0, settings.tensor_parallel, followers.folder, device, followers.check)
        engine = _build(source, card, settings, ranks)
    except BaseException:
        followers.close()
        followers.check()  # the cause, if it was theirs
        raise
    decoder = followers.leading(engine.decoder)
    return replace(engine, decoder=decoder, followers=followers, max_rows=_MAX_PARALLEL_ROWS)


@torch.no_grad()
def _build(source: WeightSource, card: ModelCard, settings: WorkerSettings, ranks: Ranks) -> Engine:
    """Builds one rank's engine. Frees the source's weights as it packs them."""
    joins = shard(source, ranks) if ranks.size > 1 else {}
    layers = layer_states(card.config, num_head_parts(source, ranks.size))
    backend = choose_backend(source, settings, ranks)
    total = sum(matrix_sizes(source).values())
    with closing(LoadingProgress(settings.model_name, total, is_shown=not ranks.rank)) as progress:
        packer = Packer(source, backend.kernels, ranks.device, backend.dtype, joins, progress)
        model = FusedModel(packer) if can_fuse(card.config) else StockModel(packer)
    ranks.end_turn()

    shape = KVShape(layers, backend.dtype, backend.transposed_keys)
    num_pages = count_pages(settings, shape, card.max_context, ranks.device, ranks.size)
    num_pages = min(map(int, ranks.exchange(str(num_pages))))  # the leader lends them for all
    pages = Pages(num_pages, settings.prefix_cache, needs_runs=not shape.transposed_keys)
    cache = KVCache(shape, pages, ranks.device)
    base = Engine(
        decoder=partial(run_portably, model),
        cache=cache,
        vocab_size=card.vocab_size,
        max_context=min(card.max_context, cache.capacity),
        kernel=packer.kernel_names,
        fingerprint=source.fingerprint(ranks.device, backend.dtype),
        tuning=Tuning(tensor_parallel=ranks.size),
    )
    return backend.start(base, model)


def _use_device(name: str, rank: int, num_ranks: int) -> torch.device:
    """Selects this rank's device. The ranks take the named GPU and those after it."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    first = int(name.partition(":")[2] or 0)
    count = torch.cuda.device_count()
    if first + num_ranks > count:
        wanted = f"the device {name} is" if num_ranks == 1 else f"{num_ranks} GPUs from {name} are"
        raise FatalError(f"{wanted} not available: torch {torch.__version__} sees {count} GPUs")
    device = torch.device("cuda", first + rank)
    torch.cuda.set_device(device)  # Triton and graphs work on the current one
    # On some cards torch prefers cuDNN's attention, which plans anew for every number of keys.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device
