"""Reads a checkpoint into transformers' own model class."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from specfleet_common.settings import WorkerSettings
from specfleet_workers.engine.backends.torch.attention import ATTENTION


def read_checkpoint(settings: WorkerSettings) -> Any:
    """In its own dtype and on the CPU, where the weights are mapped rather than read."""
    with _only_download_bars():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            settings.model_name,
            revision=settings.revision,
            dtype="auto",
            attn_implementation=ATTENTION,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers.
        raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    _stop_looking(model)
    return model.eval()


def _stop_looking(model: Any) -> None:
    """A look at the inputs makes the host wait for the device, which no graph can do."""
    model.config.pad_token_id = None  # GPT-2 would look for it, to warn
    # Of a RoPE that follows the batch's largest position, we serve only the first range.
    for module in model.modules():
        if isinstance(kind := getattr(module, "rope_type", None), dict):  # by the kind of layer
            module.rope_type = dict.fromkeys(kind, "default")
        elif kind:
            module.rope_type = "default"


@contextmanager
def _only_download_bars() -> Iterator[None]:
    """transformers' own bar counts the mapping, which takes no time. The hub's bars stay."""
    previous = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


def fingerprint_of(model: Any, device: torch.device, dtype: torch.dtype) -> str:
    """Samples every tensor, which tells checkpoints apart without reading them whole."""
    digest = hashlib.sha256(f"{device.type} {dtype}".encode())
    for _, parameter in sorted(model.named_parameters()):
        middle = parameter.numel() // 2
        digest.update(str(parameter.flatten()[middle : middle + 256].tolist()).encode())
    return digest.hexdigest()[:16]
