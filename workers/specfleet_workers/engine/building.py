"""Builds an engine from a model's own files."""

from contextlib import closing
from dataclasses import replace

import torch

from specfleet_common.model.card import ModelCard
from specfleet_common.model.layer_states import layer_states
from specfleet_common.settings import DraftSettings, TargetSettings, WorkerSettings
from specfleet_workers.engine.assembly import PackedModel, assemble
from specfleet_workers.engine.backends.backend import choose_backend
from specfleet_workers.engine.backends.native.matrix import NATIVE
from specfleet_workers.engine.batch import Taps
from specfleet_workers.engine.cache.kv_cache import KVShape
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.fingerprint import digest_weights, list_details
from specfleet_workers.engine.head import warn_of_head
from specfleet_workers.engine.heads.loading import load_head
from specfleet_workers.engine.opening import open_source
from specfleet_workers.engine.parallel.leader import Followers
from specfleet_workers.engine.parallel.ranks import Ranks, join_ranks
from specfleet_workers.engine.parallel.sharding import check_split, num_head_parts, shard
from specfleet_workers.engine.stored import StoredWeights
from specfleet_workers.engine.weights.packing import Packer
from specfleet_workers.engine.weights.progress import LoadingProgress
from specfleet_workers.engine.weights.skeleton import expert_modules
from specfleet_workers.engine.weights.source import WeightSource, matrix_sizes

# Ranks cannot halve a pass that runs out of memory, so theirs stay small. More rows gain little.
_MAX_PARALLEL_ROWS = 512


def build_engine(
    card: ModelCard,
    settings: WorkerSettings,
    device: torch.device,
    head: DraftSettings | None,
    stored: StoredWeights | None,
) -> Engine:
    """Takes those matrices that are `stored`, or else stores them."""
    source = open_source(card, settings, device)
    if isinstance(settings, TargetSettings) and settings.tensor_parallel > 1:
        if head:
            warn_of_head(head.model_name, "a head cannot run under tensor parallelism")
        return _lead(source, card, settings, device)
    if stored:
        stored.note_downloads()
    return build_rank(source, card, settings, Ranks(device), head, stored)


def _lead(
    source: WeightSource, card: ModelCard, settings: TargetSettings, device: torch.device
) -> Engine:
    """Starts the followers, and builds rank 0's engine while they build theirs."""
    check_split(source, settings.tensor_parallel)
    followers = Followers(settings.model_copy(update={"threads": torch.get_num_threads()}))
    try:
        ranks = join_ranks(0, settings.tensor_parallel, followers.folder, device, followers.check)
        engine = build_rank(source, card, settings, ranks)
    except BaseException:
        followers.close()
        followers.check()  # the cause, if it was theirs
        raise
    decoder = followers.leading(engine.decoder)
    return replace(engine, decoder=decoder, followers=followers, max_rows=_MAX_PARALLEL_ROWS)


@torch.no_grad()
def build_rank(
    source: WeightSource,
    card: ModelCard,
    settings: WorkerSettings,
    ranks: Ranks,
    head_settings: DraftSettings | None = None,
    stored: StoredWeights | None = None,
) -> Engine:
    """Builds one rank's engine. Frees the source's weights as it packs them."""
    joins = shard(source, ranks) if ranks.size > 1 else {}
    layers = layer_states(card.config, num_head_parts(source, ranks.size))
    backend = choose_backend(source, settings, ranks)
    fingerprint = digest_weights(source, settings, backend, ranks.device)
    expert_rows = _count_expert_rows(source)
    total = sum(matrix_sizes(source).values())
    with closing(LoadingProgress(settings.model_name, total, is_shown=not ranks.rank)) as progress:
        packer = Packer(source, backend.kernels, ranks.device, backend.dtype, joins, progress)
        packer.packed = stored.matrices() if stored else {}
        head = load_head(head_settings, card, packer) if head_settings else None
        make_decoder = backend.pack(packer, head.taps if head else Taps())
    ranks.end_turn()

    head_width = head.slot_width if head else 0
    shape = KVShape(layers, backend.kv_dtype, backend.transposed_keys, head_width)
    kernel = packer.kernel_names
    model = PackedModel(make_decoder, shape, kernel, fingerprint, expert_rows, backend.dtype, head)
    engine = backend.tune(assemble(model, card, settings, ranks))
    engine.cache.pages.needs_runs &= not engine.tuning.paged_attention  # it reads them in place
    checksums = ranks.exchange(str(source.checksum))
    engine = replace(engine, details=list_details(card, engine, checksums))
    if stored and backend.kernels[0] is NATIVE:
        stored.keep(packer.packed, engine)
    return engine


def _count_expert_rows(source: WeightSource) -> int:
    """Gives the rows that choose each expert twice, on average, and so seven in eight of them."""
    model = source.skeleton
    if not (paths := expert_modules(model)):
        return 1
    counts = (getattr(model.config, key, None) for key in ("num_experts_per_tok", "top_k_experts"))
    num_experts: int = model.get_submodule(paths[0]).num_experts
    return 2 * num_experts // next((count for count in counts if isinstance(count, int)), 1)
