"""One process's place among those that share a model."""

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import reduce
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, HashStore, Store  # type: ignore[attr-defined]

# Only a frozen rank takes this long. A dead one is noticed at once.
_COLLECTIVE_TIMEOUT = timedelta(minutes=5)
_POLL_S = 0.01
# Older releases of torch have only the second name, and newer ones warn of it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass
class Ranks:
    """The processes that share a model, as one of them sees them. By default it is alone."""

    device: torch.device  # this rank's
    rank: int = 0
    size: int = 1
    store: Store = field(default_factory=HashStore)
    check: Callable[[], None] = lambda: None  # raises if there is no use in waiting for the others
    sums_in_order: bool = False  # of the ranks, where NCCL's order follows a tensor's size
    _num_exchanges = 0

    def exchange(self, text: str, patience_s: float = math.inf) -> list[str]:
        """Gives every rank's text. It avoids the collectives, which may be out of step."""
        self._num_exchanges += 1
        keys = [f"exchange {self._num_exchanges} {rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], text)
        self._wait(keys, patience_s)
        return [self.store.get(key).decode() for key in keys]

    def wait_for_turn(self) -> None:
        """Waits until the rank before has ended its turn."""
        self._wait([f"turn {self.rank - 1}"], math.inf)

    def end_turn(self) -> None:
        self.store.set(f"turn {self.rank}", "")

    def part(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.chunk(self.size, dim)[self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.sums_in_order and self.size > 2:  # two numbers have one sum
            return reduce(Tensor.add, self._gather(tensor).unbind())
        dist.all_reduce(tensor := tensor.contiguous())
        return tensor

    def side_by_side(self, tensor: Tensor) -> Tensor:
        """Joins the ranks' parts of the last dimension."""
        return self._gather(tensor).movedim(0, -2).flatten(-2)

    def _gather(self, tensor: Tensor) -> Tensor:
        parts = tensor.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            _all_gather(parts.view(-1), tensor.contiguous().view(-1))
        return parts

    def _wait(self, keys: list[str], patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while not self.store.check(keys):
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_POLL_S)


def join_ranks(
    rank: int, size: int, folder: Path, device: torch.device, check: Callable[[], None]
) -> Ranks:
    """Waits until all ranks have met in `folder`, and starts their collectives."""
    ranks = Ranks(device, rank, size, FileStore(str(folder / "store"), size), check)
    ranks.exchange("")  # torch's own wait could not be interrupted
    # All ranks are on one machine, so nothing has to listen on its network.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    is_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_gpu else "gloo",
        store=ranks.store,
        rank=rank,
        world_size=size,
        timeout=_COLLECTIVE_TIMEOUT,
        device_id=device if is_gpu else None,
    )
    return ranks
