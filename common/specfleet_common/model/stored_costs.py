"""Keeps what a model's passes cost on this machine, so that its next start need not time them."""

import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

from specfleet_common.model.stamps import stamp_files
from specfleet_common.model.store import Entry, Store
from specfleet_common.settings import WorkerSettings

_VARIABLES = ("CC", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "CUDA_VISIBLE_DEVICES")


class StoredCosts:
    """The place of one worker's costs in the store. `head` names its drafting head, if any."""

    def __init__(self, store: Store, settings: WorkerSettings, head: str = "") -> None:
        self._store = store
        variables = [os.environ.get(name) for name in _VARIABLES]
        self._key = ["costs", settings.model_dump(), head, _describe_processor(), variables]
        self._stamps = stamp_files(settings.model_name, settings.revision)

    def read(self) -> dict[int, float] | None:
        """Gives a pass's seconds by its rows."""
        entry = self._store.read(self._key, self._stamps)
        return dict(entry.values) if entry else None

    def write(self, points: dict[int, float]) -> None:
        self._store.write(self._key, self._stamps, Entry(list(points.items())))


def _describe_processor() -> list[object]:
    """Machines of several kinds may share a home."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    kind = [platform.node()]
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        kind = re.findall(r"^(?:model name|flags|CPU part|Features)\s*:.*", first, re.MULTILINE)
    return [cores, *kind]
