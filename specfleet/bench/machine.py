"""The machine that a run is on, and the memory of the processes on it."""

import platform
import re
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from specfleet import __version__


def describe_machine() -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "transformers", "llguidance")}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "cpu": _field(Path("/proc/cpuinfo"), "model name") or platform.machine(),
        "cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "load_at_start": psutil.getloadavg()[0],
        "system": platform.platform(),
        "versions": {"specfleet": __version__, "python": platform.python_version(), **libraries},
    }


def resident_bytes(pid: int) -> int:
    """Returns a process's peak memory if the system keeps it, else its size now; 0 if gone."""
    if peak := _field(Path(f"/proc/{pid}/status"), "VmHWM"):
        return 1024 * int(peak.split()[0])
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def listener_of(port: int | None) -> int | None:
    """Finds the process that serves a local port, if the system will say."""
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp") if port else ():
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,):
                return connection.pid
    return None


def _field(file: Path, name: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{name}\s*:\s*(.+)", file.read_text(errors="replace"), re.M):
            return match[1]
    return None
