"""Offers a GGUF model as a source of weights, with the converter's changes undone."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import replace
from math import prod
from typing import Any

import structlog
import torch

from specfleet_common.model.gguf.header import StoredTensor
from specfleet_common.model.gguf.model import GgufWeights
from specfleet_common.model.gguf.tensors import Converted
from specfleet_workers.engine.weights.checksum import Checksum
from specfleet_workers.engine.weights.gguf.codebooks import CODEBOOK_KINDS
from specfleet_workers.engine.weights.gguf.reading import DTYPES, WeightReader
from specfleet_workers.engine.weights.quantised import Weight
from specfleet_workers.engine.weights.skeleton import make_skeleton

_SAMPLE_BYTES = 1024

log = structlog.get_logger()


class GgufSource:
    """The `WeightSource` for a GGUF model. `attention` is as for `make_skeleton`."""

    def __init__(self, weights: GgufWeights, config: Any, attention: str) -> None:
        self._weights = weights
        separate = dict(_separate(weights.tensors))
        self._stored = {name: converted.stored for name, converted in separate.items()}
        self._reader = WeightReader(self._stored.values())
        skeleton = make_skeleton(config, attention)
        self.skeleton = skeleton.model
        self.matrices = skeleton.matrices
        self.dtype = _published_dtype(self._stored.values(), config)
        self.checksum = Checksum()
        self.tensors: MutableMapping[str, Weight] = {}
        read: dict[StoredTensor, Weight] = {}  # a tied tensor is one object
        for name, stored in self._stored.items():
            if stored not in read:
                read[stored] = self._reader.read(stored, separate[name].changes)
            self.tensors[name] = read[stored]
        if widened := sorted({s.kind.name for s in read if s.kind in CODEBOOK_KINDS}):
            log.warning(
                f"no kernel keeps {', '.join(widened)} as it is: such weights are widened to "
                "10 bits, which is slower and takes more memory"
            )

    def release(self, name: str) -> None:
        del self.tensors[name]
        self.checksum.add(name, self._reader.view(self._stored[name]))
        self._reader.release(self._stored[name])

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        digest = hashlib.sha256(f"{device.type} {dtype} {self._weights.config_text}".encode())
        # The middle of every tensor tells models apart, without reading them whole.
        for name in sorted(self._weights.tensors):
            stored = self._weights.tensors[name].stored
            start = max(0, stored.num_bytes - _SAMPLE_BYTES) // 2
            digest.update(f"{name} {stored.kind.name}".encode())
            digest.update(stored.read(start, min(start + _SAMPLE_BYTES, stored.num_bytes)))
        return digest.hexdigest()[:16]


def read_tensors(tensors: dict[str, Converted]) -> dict[str, Weight]:
    """Gives a head's tensors as weights, with any experts split."""
    reader = WeightReader(converted.stored for converted in tensors.values())
    return {name: reader.read(part.stored, part.changes) for name, part in _separate(tensors)}


def _separate(tensors: dict[str, Converted]) -> Iterator[tuple[str, Converted]]:
    """Takes joined tensors apart, and stacked ones: `mlp.experts.0.up_proj.weight` is one."""
    for name, converted in tensors.items():
        whole = converted.stored
        parts = {name: whole}
        if ".experts." in name:
            parts = {
                name.replace(".experts.", f".experts.{index}."): replace(
                    whole.part(range(index, index + 1)), shape=whole.shape[1:]
                )
                for index in range(whole.shape[0])
            }
        rows = converted.changes.rows
        for part_name, part in parts.items():
            yield part_name, Converted(part.part(rows) if rows else part, converted.changes)


def _published_dtype(tensors: Iterable[StoredTensor], config: Any) -> torch.dtype:
    """Gives that of most weights. A quantised model was most likely trained in bfloat16."""
    counts: Counter[torch.dtype] = Counter()
    for stored in tensors:
        counts[DTYPES.get(stored.kind, torch.bfloat16)] += prod(stored.shape)
    dtype = counts.most_common(1)[0][0]
    overflows = dtype == torch.float16 and "gemma" in config.model_type  # their activations do
    return torch.bfloat16 if overflows else dtype
