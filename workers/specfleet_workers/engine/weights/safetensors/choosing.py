"""Chooses who reads a checkpoint: transformers, or our own mapping of its files."""

from contextlib import suppress
from typing import Any

from torch import Tensor
from transformers.utils.import_utils import is_peft_available

from specfleet_common.model.adapter import ADAPTER_CONFIG, adapter_as_model
from specfleet_common.model.quantisation import (
    Quantisation,
    declared_quantisation,
    read_quantisation,
)
from specfleet_common.settings import TargetSettings, WorkerSettings
from specfleet_workers.engine.weights.checkpoint import CheckpointSource
from specfleet_workers.engine.weights.safetensors.files import Repository, read_json
from specfleet_workers.engine.weights.safetensors.restacked import RestackedSource
from specfleet_workers.engine.weights.safetensors.source import SafetensorsSource
from specfleet_workers.engine.weights.source import WeightSource, is_quantised

# Their dense checkpoints have the fingerprint of transformers' reading, whoever reads them.
_RESTACKED = ("mixtral", "qwen3_moe")


def open_checkpoint(
    config: Any,
    settings: WorkerSettings,
    attention: str,
    *,
    is_multimodal: bool = False,
    wants_split_experts: bool = False,
) -> WeightSource:
    """Opens a checkpoint, quantised or not. `config` is its text model's.

    transformers reads the most layouts, but it reads all experts into memory to stack them.
    """
    repository = Repository(settings.model_name, settings.revision)
    declared = declared_quantisation(config)
    # Small files are fetched before the weights, so a cached dense model need not ask the hub.
    ask_hub = bool(declared) or not repository.has_weights(ask_hub=False)
    if quantisation := find_quantisation(config, repository, ask_hub=ask_hub):
        source = SafetensorsSource(config, quantisation, repository, attention)
        if declared or is_quantised(source):  # or else its config was left beside dense weights
            return source
    adapter = repository.find(ADAPTER_CONFIG, ask_hub=ask_hub)
    if adapter and not repository.has_weights(ask_hub=True):
        raise adapter_as_model(settings.model_name, adapter)
    # With peft installed, transformers would load an adapter that was left beside the weights.
    if is_multimodal or (adapter and is_peft_available()):
        return SafetensorsSource(config, None, repository, attention)
    if wants_split_experts and _is_mixture(config):
        with suppress(ValueError):  # transformers may know the layout, or else says what is wrong
            source = SafetensorsSource(config, None, repository, attention)
            is_quantising = isinstance(settings, TargetSettings) and settings.quantize
            if is_quantising or config.model_type not in _RESTACKED:
                return source
            if all(
                isinstance(w, Tensor) and w.dtype == source.dtype for w in source.tensors.values()
            ):
                return RestackedSource(source)
    return CheckpointSource(settings, attention)


def find_quantisation(
    config: Any, repository: Repository, *, ask_hub: bool = True
) -> Quantisation | None:
    declared = declared_quantisation(config)
    may_be_gptq = declared.get("quant_method", "gptq") == "gptq"  # which may have its own config
    path = repository.find("quantize_config.json", ask_hub=ask_hub) if may_be_gptq else None
    beside = {"quant_method": "gptq"} | read_json(path) if path else {}
    return read_quantisation(beside | declared) if path or declared else None


def _is_mixture(config: Any) -> bool:
    keys = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return any(getattr(config, key, None) for key in keys)
