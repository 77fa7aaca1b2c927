"""From a model's name to an engine."""

import gc
from pathlib import Path

import structlog
import torch

from specfleet_common.errors import FatalError
from specfleet_common.model.card import ModelCard, explain_failure, load_card
from specfleet_common.model.store import Store
from specfleet_common.settings import DraftSettings, TargetSettings, WorkerSettings
from specfleet_workers.engine.backends.native.library import has_library
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.parallel.ranks import join_ranks
from specfleet_workers.engine.stored import StoredWeights

log = structlog.get_logger()


def load_engine(
    card: ModelCard,
    settings: WorkerSettings,
    head: DraftSettings | None = None,
    store: Store | None = None,
) -> Engine:
    """Loads the model on its device, or devices. The class of `settings` tells the role.

    `head` names a target's drafting head. If that does not load, the engine goes without.
    """
    num_ranks = settings.tensor_parallel if isinstance(settings, TargetSettings) else 1
    device = _use_device(settings.device, 0, num_ranks)
    if settings.threads or num_ranks > 1:
        torch.set_num_threads(max(1, (settings.threads or torch.get_num_threads()) // num_ranks))
    log.info("loading", model=settings.model_name, device=str(device))
    with explain_failure(settings.model_name, settings.revision):
        stored = None
        is_allowed = settings.kernel in ("auto", "native") and settings.dtype in ("auto", "float32")
        if store and is_allowed and device.type == "cpu" and num_ranks == 1 and has_library():
            stored = StoredWeights(store, card, settings, has_head=head is not None)
        engine = _load(card, settings, device, head, stored)
    if engine.max_context < card.max_context:
        log.warning(
            "the KV cache limits the context; raise kv_cache_gb for more",
            max_context=engine.max_context,
            model_context=card.max_context,
        )
    return engine


def load_follower(settings: TargetSettings, rank: int, folder: Path) -> Engine:
    """Loads a follower's part of the model. Here `settings.threads` are for this rank alone."""
    from specfleet_workers.engine.building import build_rank
    from specfleet_workers.engine.opening import open_source

    device = _use_device(settings.device, rank, settings.tensor_parallel)
    torch.set_num_threads(settings.threads or 1)
    ranks = join_ranks(rank, settings.tensor_parallel, folder, device, check=lambda: None)
    card = load_card(settings)
    if card.config.base_model_ep_plan:
        ranks.wait_for_turn()  # transformers reads all experts into memory, where it maps the rest
    return build_rank(open_source(card, settings, device), card, settings, ranks)


def _load(
    card: ModelCard,
    settings: WorkerSettings,
    device: torch.device,
    head: DraftSettings | None,
    stored: StoredWeights | None,
) -> Engine:
    if stored and stored.has_program:
        return stored.engine()
    # It imports transformers' models, which takes longer than all the rest of a stored start.
    from specfleet_workers.engine.building import build_engine

    engine = build_engine(card, settings, device, head, stored)
    if not (stored and stored.has_program):
        return engine
    # It has just been stored. Other workers can share the mapped copy, but not this one.
    del engine
    gc.collect()
    return stored.engine()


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
    # The environment can switch TF32 on. Its 10 bits would spoil float32, and the trials with it.
    torch.backends.cuda.matmul.allow_tf32 = False
    return device
