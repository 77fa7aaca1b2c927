"""The room for recurrent layers' states, and the snapshots of them in the prefix cache."""

from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from specfleet_common.model.layer_states import RecurrentState


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What the recurrent layers keep of a text. It is never written again, so it can be shared."""

    state: Tensor  # [layers, size], in the backend's own layout
    length: int  # the tokens that the state has taken in: a whole number of pages
    trail: tuple[Tensor, ...] = ()  # the inputs of the tokens after those, each [layers, inputs]


class States:
    """Counts the sequences that hold a state, and keeps snapshots in the room that they leave.

    A snapshot is found by its last page's digest for as long as anyone holds it, kept or not.
    """

    def __init__(
        self, layers: list[RecurrentState], capacity: int, idle_share: float, device: torch.device
    ) -> None:
        (self.shape,) = set(layers)
        zeros = torch.zeros(len(layers), self.shape.size, dtype=torch.float32, device=device)
        self.empty = Snapshot(zeros, 0)
        self.num_free = capacity  # that no sequence holds
        self.max_idle = int(idle_share * capacity)
        self._held: WeakValueDictionary[bytes, Snapshot] = WeakValueDictionary()
        self._kept: OrderedDict[bytes, Snapshot] = OrderedDict()  # least recently used first
        self._endings: dict[bytes, tuple[bytes, list[Tensor]]] = {}  # the latest of each

    def __len__(self) -> int:
        """The snapshots that it keeps."""
        return len(self._kept)

    def take(self) -> None:
        self.num_free -= 1
        self._trim()

    def give_back(self) -> None:
        self.num_free += 1

    def publish(self, digest: bytes, snapshot: Snapshot, *, keep: bool) -> None:
        """Offers a snapshot to others. With `keep`, it outlives its sequence's use of it."""
        snapshot = self._held.setdefault(digest, snapshot)
        if keep:
            self._kept[digest] = snapshot
            self._kept.move_to_end(digest)
            self._trim()

    def find(self, digest: bytes) -> Snapshot | None:
        return self._held.get(digest)

    def touch(self, digest: bytes) -> None:
        if digest in self._kept:
            self._kept.move_to_end(digest)

    def keep_ending(self, digest: bytes, open_digest: bytes, inputs: list[Tensor]) -> None:
        """Keeps the inputs of the open page after a snapshot, in that snapshot's place."""
        if digest in self._kept:
            self._endings[digest] = open_digest, inputs

    def take_ending(self, digest: bytes, open_digest: bytes) -> list[Tensor] | None:
        if digest in self._endings and self._endings[digest][0] == open_digest:
            return self._endings.pop(digest)[1]
        return None

    def _trim(self) -> None:
        while len(self._kept) > min(self.max_idle, self.num_free):
            digest, _ = self._kept.popitem(last=False)
            self._endings.pop(digest, None)
