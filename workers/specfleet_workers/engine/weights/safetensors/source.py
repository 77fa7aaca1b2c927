"""Offers a safetensors checkpoint, which is mapped and not read, as a source of weights."""

import hashlib
from collections.abc import MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfleet_common.model.quantisation import (
    Gptq,
    Quantisation,
)
from specfleet_workers.engine.weights.checksum import Checksum
from specfleet_workers.engine.weights.quantised import QuantisedMatrix, Weight
from specfleet_workers.engine.weights.safetensors.files import MappedTensor, Repository
from specfleet_workers.engine.weights.safetensors.layer import FLOATS
from specfleet_workers.engine.weights.safetensors.modules import ModuleReader, by_module
from specfleet_workers.engine.weights.safetensors.names import text_names
from specfleet_workers.engine.weights.safetensors.stacks import has_dense_stacks, unstack
from specfleet_workers.engine.weights.skeleton import make_skeleton
from specfleet_workers.engine.weights.source import is_quantised

_SAMPLE_BYTES = 1024


class SafetensorsSource:
    """The `WeightSource` for a quantised checkpoint, a mixture, or a multimodal one's text model.

    Experts come stacked if the file has them all so, and dense. Otherwise they come split.
    """

    def __init__(
        self, config: Any, quantisation: Quantisation | None, repository: Repository, attention: str
    ) -> None:
        self._expected = make_skeleton(config, attention, split_experts=False)
        rename = partial(text_names, skeleton=self._expected)
        file_name, mapped = repository.map_checkpoint(_file_stems(quantisation), rename)
        if not has_dense_stacks(mapped, self._expected.shapes):
            self._expected = self._expected.with_split_experts()
            mapped = dict(unstack(mapped, self._expected.model))
        self._quantisation = quantisation
        self.skeleton = self._expected.model
        self.matrices = self._expected.matrices
        self.tensors: MutableMapping[str, Weight] = {}
        self._mapped: dict[str, list[MappedTensor]] = {}  # what each of `tensors` is read from
        self.checksum = Checksum()
        self._digest = hashlib.sha256()
        reader = ModuleReader(self._expected, quantisation)
        for path, tensors in sorted(by_module(mapped).items()):
            self._add_module(reader, path, tensors)
        self._expected.tie(self.tensors)
        self._expected.check(self.tensors, file_name)
        for name, original in self._expected.tied.items():
            self._mapped.setdefault(name, self._mapped[original])
            table = self.tensors[original]
            if isinstance(table, Tensor) and self.tensors[name] is table and is_quantised(self):
                self.tensors[name] = self.tensors[original] = _packed_once(table)
        dense = (weight for weight in self.tensors.values() if isinstance(weight, Tensor))
        self.dtype: torch.dtype = config.dtype if config.dtype in FLOATS else next(dense).dtype

    def release(self, name: str) -> None:
        for tensor in self._mapped[name]:
            self.checksum.add(tensor.name, tensor.values)
        self.discard(name)

    def discard(self, name: str) -> None:
        """Frees a tensor, and leaves it out of the checksum."""
        del self.tensors[name]
        for tensor in self._mapped.pop(name):
            tensor.drop_pages()

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        text = f"{device.type} {dtype} {self._digest.hexdigest()}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _add_module(
        self, reader: ModuleReader, path: str, tensors: dict[str, MappedTensor]
    ) -> None:
        for _, tensor in sorted(tensors.items()):
            values = tensor.values
            self._digest.update(f"{tensor.name} {values.dtype} {values.nbytes}".encode())
            self._digest.update(_sample(values))
        for name, weight, mapped in reader.read(path, tensors):
            self.tensors[name] = weight
            self._mapped[name] = mapped
            if isinstance(weight, QuantisedMatrix):
                self._digest.update(weight.kind.encode())


def _sample(values: Tensor) -> bytes:
    """Gives the middle of a tensor, which tells checkpoints apart without reading them whole."""
    run = values if values.is_contiguous() else values[len(values) // 2]
    data = run.contiguous().view(-1).view(torch.uint8)
    return data[len(data) // 2 :][:_SAMPLE_BYTES].numpy().tobytes()


def _packed_once(table: Tensor) -> QuantisedMatrix:
    """Lets a dense embedding and the head share one copy. It may be half of a small model."""
    outputs, inputs = table.shape
    return QuantisedMatrix((outputs, inputs), "dense", lambda start, stop: table[start:stop])


def _file_stems(quantisation: Quantisation | None) -> list[str]:
    if not isinstance(quantisation, Gptq):
        return ["model"]
    default = f"gptq_model-{quantisation.bits}bit-{quantisation.group_size}g"  # AutoGPTQ's
    return ["model", quantisation.model_file_base_name or default]
