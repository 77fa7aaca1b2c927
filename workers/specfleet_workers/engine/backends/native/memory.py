"""Memory for packed weights, in huge pages if it can, which spares a stream most page walks."""

import mmap
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_CACHE_LINE = 64
# Matrices of up to a quarter of this share a mapping, or they would fill no huge page.
_SHARED_BYTES = 2**25
_HUGE_SHARE = 0.8  # of a mapping that is good enough. Small pages slow a pass by about a sixth
_ANONYMOUS_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")

_lock = threading.Lock()
_spare = torch.empty(0, dtype=torch.uint8)  # what is left of the latest shared mapping


def allocate(num_bytes: int) -> Tensor:
    """Gives zeroed bytes that begin a cache line."""
    global _spare
    num_bytes += -num_bytes % _CACHE_LINE
    if num_bytes > _SHARED_BYTES // 4:
        return _map(num_bytes)
    with _lock:
        if len(_spare) < num_bytes:
            _spare = _map(_SHARED_BYTES)
        taken, _spare = _spare[:num_bytes], _spare[num_bytes:]
    return taken


def gains_by_copying(blocks: Sequence[memoryview]) -> bool:
    """Tells whether blocks of one mapped file, all read, lack huge pages that a copy would get."""
    if (size := sum(map(len, blocks))) < _SHARED_BYTES:
        return False
    start = np.frombuffer(memoryview(blocks[0].obj), np.uint8).ctypes.data
    with suppress(OSError):  # only Linux has these
        if "[never]" not in _ANONYMOUS_HUGE_PAGES.read_text():
            after = Path("/proc/self/smaps").read_text().partition(f"\n{start:08x}-")[2]
            mapping = after.partition("VmFlags")[0]
            num_kb = sum(map(int, re.findall(r"PmdMapped: *(\d+)", mapping)))
            return 1024 * num_kb < _HUGE_SHARE * size
    return False


def copy_of(block: memoryview) -> memoryview:
    copy = allocate(len(block))[: len(block)].numpy()
    np.copyto(copy, np.frombuffer(block, np.uint8))
    return copy.data


def _map(num_bytes: int) -> Tensor:
    mapping = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    # A last page that is only begun would be taken whole.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, num_bytes - num_bytes % _HUGE_PAGE)
    return memory[start : start + num_bytes]
