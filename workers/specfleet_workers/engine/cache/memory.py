"""Sizes the KV cache by the memory that the weights have left, and its prefixes by what is free."""

import math
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import psutil
import torch

from specfleet_common.settings import DraftSettings, WorkerSettings
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.pages import PAGE_SIZE, pages_for

GB = 10**9
# A GPU's cache is taken at once, and a drafter may start before the target that shares its card.
_DRAFT_FRACTIONS = {"cpu": 0.15, "cuda": 0.05}
_TARGET_FRACTION = 0.5
_MAX_DEFAULT_CPU_BYTES = 4 * GB
# More than an orchestrator's running requests can fill is of no use.
_MAX_CONTEXTS = 256
# The part of a cache that goes to recurrent layers, if there are any.
_STATES_SHARE = 0.5
# Prefixes leave a CPU's other processes this much.
_SPARE_CPU_BYTES = GB

_mapped: WeakKeyDictionary[object, int] = WeakKeyDictionary()


class CacheSize(NamedTuple):
    """What a cache has room for."""

    num_pages: int
    num_states: int  # of recurrent layers: one for each running sequence and each snapshot


def size_cache(
    settings: WorkerSettings, shape: KVShape, max_context: int, device: torch.device, num_ranks: int
) -> CacheSize:
    """Gives what this rank can afford. Raises ValueError if no sequence would fit."""
    page_bytes = PAGE_SIZE * shape.bytes_per_token
    least = _rounded_up(page_bytes + shape.bytes_per_state) / GB
    if settings.kv_cache_gb is not None:
        budget = settings.kv_cache_gb * GB
        most_pages = math.inf
        advice = f"its KV cache needs a kv_cache_gb of at least {least:.2g}"
    else:
        is_drafter = isinstance(settings, DraftSettings)
        default = _DRAFT_FRACTIONS[device.type] if is_drafter else _TARGET_FRACTION
        fraction = settings.kv_cache_fraction or default
        budget = fraction * (free := free_bytes(device))
        if device.type == "cpu":
            if not settings.kv_cache_fraction:
                budget = min(budget, _MAX_DEFAULT_CPU_BYTES)
            budget /= num_ranks  # they share one memory
        most_pages = _MAX_CONTEXTS * pages_for(max_context)
        advice = (
            f"a kv_cache_fraction of {fraction:g} of the {free / GB:.2g} GB that are free "
            f"holds no page of its KV cache ({least:.2g} GB)"
        )
    num_states = 0
    if shape.recurrent:
        num_states = max(1, int(_STATES_SHARE * budget / shape.bytes_per_state))
        budget -= num_states * shape.bytes_per_state
    if (num_pages := int(min(budget / page_bytes, most_pages))) < 1:
        raise ValueError(advice)
    return CacheSize(num_pages, num_states)


def _rounded_up(size: int) -> int:
    """Gives the next number of two digits and then zeros, so that advice can be taken as it is."""
    step: int = 10 ** (len(str(size)) - 2)
    return (size // step + 1) * step


def limit_prefixes(cache: KVCache) -> None:
    """Keeps idle pages from taking a machine's last memory. A GPU's cache has all of its own.

    A CPU's takes memory as it fills, so several workers may each have counted on the same.
    """
    if cache.device.type == "cpu":
        spare = max(0, free_bytes(cache.device) - _SPARE_CPU_BYTES)
        num_more = spare // (PAGE_SIZE * cache.shape.bytes_per_token)
        cache.pages.max_taken = cache.pages.peak_taken + num_more


def count_mapped(holder: object, num_bytes: int) -> None:
    """Notes weights that lie in a mapped file while `holder` lives. The system calls those free."""
    _mapped[holder] = num_bytes


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = max(0, psutil.virtual_memory().available - sum(_mapped.values()))
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return free  # no container, or one without a limit
    return min(free, limit - int(psutil.Process().memory_info().rss))
