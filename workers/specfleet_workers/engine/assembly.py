"""Gives packed weights their KV cache, which makes an engine of them."""

from dataclasses import dataclass

import torch

from specfleet_common.model.card import ModelCard
from specfleet_common.protocol.tuning import Tuning
from specfleet_common.settings import WorkerSettings
from specfleet_workers.engine.batch import MakeDecoder
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.memory import size_cache
from specfleet_workers.engine.cache.pages import Pages
from specfleet_workers.engine.cache.states import States
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.head import Head
from specfleet_workers.engine.parallel.ranks import Ranks


@dataclass(frozen=True)
class PackedModel:
    """One rank's weights, and what an `Engine` says of them."""

    make_decoder: MakeDecoder
    shape: KVShape
    kernel: str
    fingerprint: str
    expert_rows: int
    dtype: torch.dtype = torch.float32
    head: Head | None = None


def assemble(model: PackedModel, card: ModelCard, settings: WorkerSettings, ranks: Ranks) -> Engine:
    shape = model.shape
    size = size_cache(settings, shape, card.max_context, ranks.device, ranks.size)
    num_pages = min(map(int, ranks.exchange(str(size.num_pages))))  # the leader lends them for all
    pages = Pages(num_pages, settings.prefix_cache, needs_runs=not shape.transposed_keys)
    states = None
    if shape.recurrent:
        states = States(shape.recurrent, size.num_states, settings.prefix_cache, ranks.device)
    cache = KVCache(shape, pages, ranks.device, states)
    return Engine(
        decoder=model.make_decoder(cache),
        cache=cache,
        vocab_size=card.vocab_size,
        max_context=min(card.max_context, cache.capacity),
        kernel=model.kernel,
        fingerprint=model.fingerprint,
        dtype=model.dtype,
        tuning=Tuning(tensor_parallel=ranks.size),
        expert_rows=model.expert_rows,
        head=model.head,
    )
