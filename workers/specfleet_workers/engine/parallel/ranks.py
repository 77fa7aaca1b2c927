"""One process's place among those that share a model."""

import math
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore

# Only a frozen rank takes this long. A dead one is noticed at once.
_COLLECTIVE_TIMEOUT = timedelta(minutes=5)
_POLL_S = 0.01


class Ranks:
    """Rank 0 of 1, until it joins others."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self._num_exchanges = 0

    def join(
        self, rank: int, size: int, folder: Path, device: torch.device, check: Callable[[], None]
    ) -> None:
        """They meet in `folder`. `check` raises if there is no use in waiting for the others."""
        self.rank, self.size, self._check = rank, size, check
        self._store = FileStore(str(folder / "store"), size)
        self.exchange("")  # torch's own wait could not be interrupted
        # All ranks are on one machine, so nothing has to listen on its network.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        is_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if is_gpu else "gloo",
            store=self._store,
            rank=rank,
            world_size=size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if is_gpu else None,
        )

    def exchange(self, text: str, patience_s: float = math.inf) -> list[str]:
        """Every rank's text. It goes apart from the collectives, which may be out of step."""
        if self.size == 1:
            return [text]
        self._num_exchanges += 1
        keys = [f"exchange {self._num_exchanges} {rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], text)
        self._wait(keys, patience_s)
        return [self._store.get(key).decode() for key in keys]

    def wait_for_turn(self) -> None:
        """Until the rank before has ended its own."""
        self._wait([f"turn {self.rank - 1}"], math.inf)

    def end_turn(self) -> None:
        if self.size > 1:
            self._store.set(f"turn {self.rank}", "")

    def part(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.chunk(self.size, dim)[self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor := tensor.contiguous())
        return tensor

    def side_by_side(self, tensor: Tensor) -> Tensor:
        """Joins the ranks' parts of the last dimension."""
        parts = tensor.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            dist.all_gather_single(parts.view(-1), tensor.contiguous().view(-1))
        return parts.movedim(0, -2).flatten(-2)

    def _wait(self, keys: list[str], patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while not self._store.check(keys):
            self._check()
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_POLL_S)
