"""A batch, as the leader sends it to its followers."""

from typing import Any

from specfleet_workers.engine.batch import Batch, Segment
from specfleet_workers.engine.cache.kv_cache import KVCache


def describe(batch: Batch) -> list[Any]:
    segments = [
        (own.rows.start, own.rows.stop, own.num_keys, own.num_tokens, own.pages, own.parents)
        for own in batch.segments
    ]
    return [batch.moves, segments, batch.tokens, batch.positions, batch.slots, batch.logit_rows]


def rebuild(message: list[Any], cache: KVCache, windows: list[int | None]) -> Batch:
    """Also makes its moves in this rank's cache."""
    moves, segments, *rows = message
    cache.move(*moves)
    own = [Segment(slice(start, stop), *rest) for start, stop, *rest in segments]
    return Batch(cache, windows, cache.settle(), own, *rows)
