"""Offers a source's stacked experts as a matrix each, which can be packed or quantised."""

import threading
from collections import Counter
from collections.abc import MutableMapping

import torch
from torch import Tensor

from specfleet_workers.engine.weights.quantised import Weight
from specfleet_workers.engine.weights.skeleton import layers_of, split_stack, stacks_in
from specfleet_workers.engine.weights.source import WeightSource


def split_experts(source: WeightSource) -> WeightSource:
    """Gives the source with names such as `experts.0.up_proj.weight`, and without stacks."""
    return _SplitSource(source) if stacks_in(source.skeleton, source.tensors) else source


class _SplitSource:
    """The `WeightSource` whose experts are views of another's stacks.

    A stack is released with the last of its views, so the checksum is the other's.
    """

    def __init__(self, stacked: WeightSource) -> None:
        self._stacked = stacked
        self.skeleton = stacked.skeleton
        self.dtype = stacked.dtype
        self.checksum = stacked.checksum
        self.tensors: MutableMapping[str, Weight] = dict(stacked.tensors)
        self._stacks: dict[str, str] = {}  # by view
        for name in stacks_in(self.skeleton, self.tensors):
            stack = self.tensors.pop(name)
            assert isinstance(stack, Tensor)
            views = split_stack(self.skeleton, name, stack)
            self.tensors.update(views)
            self._stacks |= dict.fromkeys(views, name)
        self.matrices = stacked.matrices + layers_of(self._stacks)
        self._views_left = Counter(self._stacks.values())
        self._lock = threading.Lock()

    def release(self, name: str) -> None:
        del self.tensors[name]
        if stack := self._stacks.get(name):
            with self._lock:
                self._views_left[stack] -= 1
                if self._views_left[stack]:
                    return
        self._stacked.release(stack or name)

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        return self._stacked.fingerprint(device, dtype)
