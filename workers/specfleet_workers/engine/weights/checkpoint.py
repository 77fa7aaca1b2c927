"""Reads a transformers checkpoint, and offers it as a source of weights."""

import ctypes
import hashlib
import mmap
import sys
from collections import Counter
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Conv1D
from transformers.utils import logging as transformers_logging

from specfleet_common.settings import WorkerSettings


class CheckpointSource:
    """The `WeightSource` for a transformers checkpoint, whose tensors are mapped, not read.

    `attention` names the registered function that the skeleton's layers will call.
    """

    def __init__(self, settings: WorkerSettings, attention: str) -> None:
        self.skeleton = _read_model(settings, attention)
        self.dtype: torch.dtype = self.skeleton.dtype
        # The middle of every tensor tells checkpoints apart, without reading them whole.
        flat = (parameter.flatten() for _, parameter in sorted(self.skeleton.named_parameters()))
        self._samples = "".join(str(values[len(values) // 2 :][:256].tolist()) for values in flat)
        self.matrices: list[str] = []
        self.tensors: MutableMapping[str, Tensor] = {}
        for path, module in self.skeleton.named_modules():
            if type(module) in (nn.Linear, Conv1D):
                self.matrices.append(path)
            for name, parameter in list(module.named_parameters(recurse=False)):
                tensor = parameter.detach()
                self.tensors[f"{path}.{name}"] = tensor.t() if type(module) is Conv1D else tensor
                setattr(module, name, None)
        users = Counter(tensor.data_ptr() for tensor in self.tensors.values())
        self._tied = {name for name, tensor in self.tensors.items() if users[tensor.data_ptr()] > 1}

    def release(self, name: str) -> None:
        tensor = self.tensors.pop(name)
        if name not in self._tied:  # or it is read again, under its other name
            _release_pages(tensor)

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        return hashlib.sha256(f"{device.type} {dtype}{self._samples}".encode()).hexdigest()[:16]


def _read_model(settings: WorkerSettings, attention: str) -> Any:
    """Gives transformers' model, on the CPU and in the file's dtype."""
    # transformers' bar counts the mapping, which takes no time. The hub's download bars stay.
    previous_hook = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            settings.model_name,
            revision=settings.revision,
            dtype="auto",
            attn_implementation=attention,
            trust_remote_code=False,
            output_loading_info=True,
        )
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers.
        raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    _avoid_host_reads(model)
    return model.eval()


def _avoid_host_reads(model: Any) -> None:
    """Stops the model from reading its inputs on the host, which no graph can capture."""
    model.config.pad_token_id = None  # GPT-2 would look for it, to warn
    # Of a RoPE that follows the batch's largest position, we serve only the first range.
    for module in model.modules():
        if isinstance(kind := getattr(module, "rope_type", None), dict):  # by the kind of layer
            module.rope_type = dict.fromkeys(kind, "default")
        elif kind:
            module.rope_type = "default"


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
