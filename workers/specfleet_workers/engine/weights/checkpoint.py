"""Reads a transformers checkpoint, and offers it as a source of weights."""

import ctypes
import hashlib
import mmap
import sys
from collections import Counter
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from specfleet_common.model.hub_cache import cached_snapshot, is_cached
from specfleet_common.settings import WorkerSettings
from specfleet_workers.engine.weights.checksum import Checksum
from specfleet_workers.engine.weights.skeleton import (
    avoid_host_reads,
    linear_layers,
    take_parameters,
)

_SCALES = (".scales", ".weight_scale", ".weight_scale_inv")
_SAMPLE_SIZE = 256


class CheckpointSource:
    """The `WeightSource` for a transformers checkpoint, whose tensors are mapped, not read.

    `attention` names the registered function that the skeleton's layers will call.
    """

    def __init__(self, settings: WorkerSettings, attention: str) -> None:
        self.skeleton = _read_model(settings, attention)
        self.dtype: torch.dtype = self.skeleton.dtype
        parameters = sorted(self.skeleton.named_parameters())
        self._samples = sample_middles([parameter] for _, parameter in parameters)
        self.checksum = Checksum()
        self.matrices = linear_layers(self.skeleton)
        self.tensors: MutableMapping[str, Any] = take_parameters(self.skeleton)
        self._addresses = {name: tensor.data_ptr() for name, tensor in self.tensors.items()}
        self._users = Counter(self._addresses.values())

    def release(self, name: str) -> None:
        tensor = self.tensors.pop(name)
        self.checksum.add(name, tensor)
        address = self._addresses[name]
        self._users[address] -= 1
        if not self._users[address]:  # or it is read again, under its other name
            _release_pages(tensor)

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        return digest_samples(self._samples, device, dtype)


def sample_middles(tensors: Iterable[Sequence[Tensor]]) -> str:
    """Shows the middle of every tensor, which tells checkpoints apart without reading them whole.

    Each tensor comes as the parts that follow each other in it.
    """
    samples = []
    for parts in tensors:
        start = sum(part.numel() for part in parts) // 2
        sample: list[float] = []
        for part in parts:
            sample += part.flatten()[start:][: _SAMPLE_SIZE - len(sample)].tolist()
            start = max(0, start - part.numel())
        samples.append(str(sample))
    return "".join(samples)


def digest_samples(samples: str, device: torch.device, dtype: torch.dtype) -> str:
    return hashlib.sha256(f"{device.type} {dtype}{samples}".encode()).hexdigest()[:16]


def _read_model(settings: WorkerSettings, attention: str) -> Any:
    """Gives transformers' model, on the CPU and in the file's dtype."""
    name = settings.model_name
    revision = settings.revision
    # Given a name, transformers would ask the hub for an adapter, even with `local_files_only`.
    place = cached_snapshot(name, revision) if is_cached(name, revision) else None
    # transformers' bar counts the mapping, which takes no time. The hub's download bars stay.
    previous_hook = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            place or name,
            revision=revision,
            dtype="auto",
            attn_implementation=attention,
            trust_remote_code=False,
            output_loading_info=True,
        )
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)
    model, report = loaded
    if scales := sorted(key for key in report["unexpected_keys"] if key.endswith(_SCALES)):
        # transformers would take the codes for weights.
        raise ValueError(f"it has {scales[0]}, but config.json does not say how it is quantised")
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers.
        raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    avoid_host_reads(model)
    return model.eval()


def _release_pages(tensor: Tensor) -> None:
    """Gives a tensor's memory back to the system now.

    A checkpoint is one mapped file, and pages that were read stay resident for as long as any
    of its tensors lives: a whole second copy of the model by the end of loading.
    """
    is_unbroken = tensor.is_contiguous() or tensor.transpose(0, -1).is_contiguous()
    if sys.platform != "linux" or not is_unbroken:
        return
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
