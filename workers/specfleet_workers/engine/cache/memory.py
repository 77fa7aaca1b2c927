"""Sizes the KV cache by the memory that the weights have left."""

from pathlib import Path

import psutil
import torch

from specfleet_common.settings import DraftSettings, WorkerSettings
from specfleet_workers.engine.cache.kv_cache import KVShape
from specfleet_workers.engine.cache.pages import PAGE_SIZE, pages_for

GB = 10**9
# A GPU's cache is taken at once, and a drafter may start before the target that shares its card.
_DRAFT_FRACTIONS = {"cpu": 0.15, "cuda": 0.05}
_TARGET_FRACTION = 0.5
_MAX_DEFAULT_CPU_BYTES = 4 * GB
# More than an orchestrator's running requests can fill is of no use.
_MAX_CONTEXTS = 256


def count_pages(
    settings: WorkerSettings, shape: KVShape, max_context: int, device: torch.device, num_ranks: int
) -> int:
    """Gives the pages that this rank can afford. Raises ValueError if that is none."""
    page_bytes = PAGE_SIZE * shape.bytes_per_token
    if settings.kv_cache_gb is not None:
        num_pages = int(settings.kv_cache_gb * GB / page_bytes)
        advice = f"its KV cache needs a kv_cache_gb of at least {page_bytes / GB:.2g}"
    else:
        is_drafter = isinstance(settings, DraftSettings)
        default = _DRAFT_FRACTIONS[device.type] if is_drafter else _TARGET_FRACTION
        fraction = settings.kv_cache_fraction or default
        budget = fraction * (free := free_bytes(device))
        if device.type == "cpu":
            if not settings.kv_cache_fraction:
                budget = min(budget, _MAX_DEFAULT_CPU_BYTES)
            budget /= num_ranks  # they share one memory
        num_pages = min(int(budget / page_bytes), _MAX_CONTEXTS * pages_for(max_context))
        advice = (
            f"a kv_cache_fraction of {fraction:g} of the {free / GB:.2g} GB that are free "
            f"holds no page of its KV cache ({page_bytes / GB:.2g} GB)"
        )
    if num_pages < 1:
        raise ValueError(advice)
    return num_pages


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return free  # no container, or one without a limit
    return min(free, limit - int(psutil.Process().memory_info().rss))
