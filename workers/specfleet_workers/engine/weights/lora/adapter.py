"""Reads a PEFT adapter's tensors, and fits them to the model's config."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import structlog
import torch
from torch import Tensor, nn
from transformers import Conv1D

from specfleet_common.model.adapter import ADAPTER_CONFIG, LoraConfig, read_lora_config
from specfleet_common.model.gguf.names import is_local
from specfleet_workers.engine.weights.checksum import Checksum
from specfleet_workers.engine.weights.lora.update import Update
from specfleet_workers.engine.weights.safetensors.files import Repository, map_files, read_json
from specfleet_workers.engine.weights.safetensors.names import text_names
from specfleet_workers.engine.weights.skeleton import (
    Skeleton,
    expert_modules,
    is_transposed,
    split_stack,
)

# A layer, and one of the tensors that an adapter has for it.
_LORA_TENSOR = re.compile(r"(.*)\.(lora_\w+?(?:\.bias)?)(?:\.weight)?")
_MAGNITUDES = "lora_magnitude_vector"
_WRAPPED = ".base_layer"  # a step that peft adds each time it wraps a module

log = structlog.get_logger()


class Adapter:
    """A LoRA in a folder or on the hub. Making one checks it against the model's skeleton."""

    def __init__(self, name: str, skeleton: Skeleton) -> None:
        self.config, tensors = _read(name)
        self.updates: dict[str, Update] = {}  # by the name of the model's tensor
        self.bias_updates: dict[str, Tensor] = {}
        self.replacements: dict[str, Tensor] = {}  # those that were trained whole
        self._skeleton = skeleton
        self._checksum = Checksum()  # of all that changes the model
        layers: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
        names = text_names(tensors, skeleton)
        if not names:
            raise ValueError("it changes nothing in the text model")
        if len(names) < len(tensors):
            unused = min(tensors.keys() - names.keys())
            log.info("ignoring what the adapter has outside the text model", such_as=unused)
        for original, renamed in names.items():
            tensor = tensors[original]
            if not tensor.is_floating_point() or not tensor.isfinite().all():
                raise ValueError(f"{original} has values that are not finite floats")
            self._checksum.add(f"{renamed} {tensor.dtype}", tensor)
            if match := _LORA_TENSOR.fullmatch(renamed):
                # The config's patterns match a layer's name in the adapter.
                layers[match[1], original.rpartition(".lora_")[0]][match[2]] = tensor
            else:
                self._add_replacement(renamed.replace(_WRAPPED, ""), tensor)
        experts = expert_modules(skeleton.model)
        for (layer, original), parts in layers.items():
            layer = layer.replace(_WRAPPED, "")
            add = self._add_stack_update if layer in experts else self._add_update
            add(layer, original.replace(_WRAPPED, ""), parts)

    def digest(self) -> str:
        """Tells adapters apart by all of their tensors and scales."""
        scales = sorted((name, update.scale) for name, update in self.updates.items())
        return f"{self._checksum} {scales}"

    def _add_replacement(self, name: str, tensor: Tensor) -> None:
        shape = self._shape_of(name)
        module = self._module(name.rpartition(".")[0])
        tensor = tensor.t() if isinstance(module, Conv1D) else tensor
        is_table = isinstance(module, nn.Embedding) or name == "lm_head.weight"
        if is_table and tensor.shape[1:] == shape[1:] and len(tensor) != shape[0]:
            raise ValueError(
                f"it has {len(tensor)} tokens and the model {shape[0]}; merge an adapter that "
                "changes the vocabulary with peft, and serve the result"
            )
        self.replacements[name] = self._checked(name, tensor, shape)

    def _add_update(self, layer: str, original: str, parts: dict[str, Tensor]) -> None:
        def take(key: str, *shape: int) -> Tensor:
            if key not in parts:
                raise ValueError(f"{layer} lacks its {key}")
            return self._checked(f"{layer}.{key}", parts.pop(key), shape)

        if len(shape := self._shape_of(name := f"{layer}.weight")) != 2:
            raise ValueError(f"it adapts {layer}, which is no matrix")
        outputs, inputs = shape
        module = self._module(layer)
        if module and not isinstance(module, nn.Linear | nn.Embedding | Conv1D):
            original += ".weight"  # such as a router's, which is adapted as a parameter
        rank = self.config.rank_of(original)
        scale = self.config.scale_of(original)
        if isinstance(module, nn.Embedding):
            if self.config.use_dora:
                raise ValueError("DoRA on an embedding is not supported")
            left = take("lora_embedding_A", rank, outputs).T
            self.updates[name] = Update(left, take("lora_embedding_B", inputs, rank).T, scale)
        else:
            right = take("lora_A", rank, inputs)
            lengths = take(_MAGNITUDES, outputs) if self.config.use_dora else None
            self.updates[name] = Update(take("lora_B", outputs, rank), right, scale, lengths)
        if "lora_B.bias" in parts:
            if f"{layer}.bias" not in self._skeleton.shapes:
                raise ValueError(f"it gives {layer} a bias, for which the model has no place")
            self.bias_updates[f"{layer}.bias"] = take("lora_B.bias", outputs).float() * scale
        if parts:
            raise ValueError(f"{layer} has {min(parts)}, which its config does not call for")

    def _add_stack_update(self, path: str, original: str, parts: dict[str, Tensor]) -> None:
        """Splits the factors of a layer's stacked experts. Only their shapes say of which stack."""
        model = self._skeleton.model
        module = model.get_submodule(path)
        count = module.num_experts
        width, inner = self._shape_of(f"{path}.0.down_proj.weight")
        stacks = {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}
        shapes = {key: tuple(tensor.shape) for key, tensor in parts.items()}
        for stack, (outputs, inputs) in stacks.items():
            ranks = count * self.config.rank_of(f"{original}.{stack}")
            if shapes == {"lora_A": (ranks, inputs), "lora_B": (outputs, ranks)}:
                break
        else:
            raise self._misfit(f"its factors for {path} fit none of the model's experts")
        if outputs == inputs and not is_transposed(module) and not self.config.is_from(0, 22):
            raise ValueError(f"an earlier peft may have swapped its factors for {path}.{stack}")
        scale = self.config.scale_of(f"{original}.{stack}")
        rights = parts["lora_A"].reshape(count, -1, inputs)
        lefts = parts["lora_B"].reshape(outputs, -1, count).permute(2, 0, 1)
        lefts = lefts.mT if is_transposed(module) else lefts
        for name, left in split_stack(model, f"{path}.{stack}", lefts).items():
            index = int(name.removeprefix(f"{path}.").partition(".")[0])
            self.updates[name] = Update(left, rights[index], scale)

    def _module(self, path: str) -> Any:
        """A split expert has none."""
        return None if ".experts." in path else self._skeleton.model.get_submodule(path)

    def _shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._skeleton.shapes:
            raise self._misfit(f"it changes {name}, which the model does not have")
        return self._skeleton.shapes[name]

    def _checked(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape != shape:
            raise self._misfit(f"{name} has the shape {list(tensor.shape)}, not {list(shape)}")
        return tensor

    def _misfit(self, problem: str) -> ValueError:
        base = self.config.base_model_name_or_path
        hint = f"it was trained on {base}" if base else "was it trained on another model?"
        return ValueError(f"{problem}; {hint}")


def _read(name: str) -> tuple[LoraConfig, dict[str, Tensor]]:
    """Gives the config, and the tensors under the names that the adapted model had."""
    if is_local(name) and not Path(name).is_dir():
        is_file = Path(name).is_file()
        raise ValueError("name the folder that holds it" if is_file else "there is no such folder")
    repository = Repository(name)
    if not (path := repository.find(ADAPTER_CONFIG)):
        raise ValueError(f"found no {ADAPTER_CONFIG}")
    config = read_lora_config(read_json(path))
    if path := repository.find("adapter_model.safetensors"):
        mapped = map_files([Path(path)], lambda names: {name: name for name in names})
        tensors = {name: tensor.values for name, tensor in mapped.items()}
    elif path := repository.find("adapter_model.bin"):
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise ValueError("found no adapter_model.safetensors")
    return config, {
        name.removeprefix("base_model.model."): tensor.detach() for name, tensor in tensors.items()
    }
