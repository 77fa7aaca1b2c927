"""Lets a dense mixture that is mapped an expert at a time pass for the one transformers stacks."""

import re
import threading
from collections import defaultdict
from collections.abc import MutableMapping

import torch
from torch import Tensor

from specfleet_workers.engine.weights.checkpoint import digest_samples, sample_middles
from specfleet_workers.engine.weights.checksum import Checksum
from specfleet_workers.engine.weights.quantised import Weight
from specfleet_workers.engine.weights.safetensors.source import SafetensorsSource

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_STACKS = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}


class RestackedSource:
    """The `WeightSource` of a dense mixture, with `CheckpointSource`'s fingerprint and checksum.

    Those are of the stacks, which this never makes. A layer's experts are released together.
    """

    def __init__(self, split: SafetensorsSource) -> None:
        self._split = split
        self.skeleton = split.skeleton
        self.matrices = split.matrices
        self.dtype = split.dtype
        self.checksum = Checksum()
        self.tensors: MutableMapping[str, Weight] = dict(split.tensors)
        # The names of each stack's parts, in its order. Any other tensor is its own only part.
        self._parts: dict[str, list[str]] = defaultdict(list)
        weights = [f"{layer}.weight" for layer in split.matrices]
        for name in dict.fromkeys([*weights, *split.tensors]):
            self._parts[_stack_of(name)].append(name)
        self._num_left = {stack: len(parts) for stack, parts in self._parts.items()}
        self._lock = threading.Lock()
        tied = self.skeleton.all_tied_weights_keys
        stacks = (
            stack
            for stack in sorted(self._parts)
            if stack not in tied or split.tensors[stack] is not split.tensors[tied[stack]]
        )
        self._samples = sample_middles(map(self._values, stacks))

    def release(self, name: str) -> None:
        del self.tensors[name]
        stack = _stack_of(name)
        with self._lock:
            self._num_left[stack] -= 1
            if self._num_left[stack]:
                return
        self.checksum.add(stack, *self._values(stack))
        for part in self._parts[stack]:
            self._split.discard(part)

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        return digest_samples(self._samples, device, dtype)

    def _values(self, stack: str) -> list[Tensor]:
        weights = (self._split.tensors[name] for name in self._parts[stack])
        return [weight for weight in weights if isinstance(weight, Tensor)]


def _stack_of(name: str) -> str:
    match = _EXPERT.fullmatch(name)
    return f"{match[1]}.{_STACKS[match[2]]}" if match else name
