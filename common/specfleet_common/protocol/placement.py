"""Where a worker computes, which decides whether it can work while another does."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Placement:
    """The machine, cores and cards that a worker computes on."""

    machine: str
    cores: tuple[int, ...]  # those that it may run on
    threads: int
    gpu: str = ""  # which cards, with commas between, if it computes on any

    @classmethod
    def here(cls, threads: int, gpu: str) -> "Placement":
        machine, cores = socket.gethostname(), set(range(os.cpu_count() or 1))
        with suppress(OSError, AttributeError):
            # Containers have host names of their own, and share this.
            machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            cores = os.sched_getaffinity(0)
        return cls(machine, tuple(sorted(cores)), threads, gpu)

    def competes_with(self, other: "Placement") -> bool:
        if self.machine != other.machine:
            return False
        if self.gpu or other.gpu:
            return not set(self.gpu.split(",")).isdisjoint(other.gpu.split(","))
        overlap = not set(self.cores).isdisjoint(other.cores)
        return overlap and self.threads + other.threads > len({*self.cores, *other.cores})
