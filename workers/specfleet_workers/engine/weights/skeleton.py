"""transformers' model without its weights, and the tensors that a source must supply for it."""

from collections.abc import Iterable, Mapping, MutableMapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Conv1D

from specfleet_workers.engine.weights.quantised import Weight

# The names of the tensors in which transformers stacks a layer's experts.
STACKS = ("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


@dataclass(frozen=True)
class Skeleton:
    """A model that takes no memory for parameters, and the names and shapes of those it needs."""

    model: Any  # for `WeightSource.skeleton`
    matrices: list[str]  # for `WeightSource.matrices`
    shapes: dict[str, tuple[int, ...]]  # by tensor. A matrix is [outputs, inputs], GPT-2's too
    tied: dict[str, str]  # `lm_head.weight` to the embedding's name, if the config ties them

    def with_split_experts(self) -> "Skeleton":
        """Gives the same model, in need of each expert's matrices in place of their stacks."""
        matrices = list(self.matrices)
        shapes = dict(self.shapes)
        for stack in stacks_in(self.model, shapes):
            views = split_stack(self.model, stack, torch.empty(shapes.pop(stack), device="meta"))
            matrices += layers_of(views)
            shapes |= {name: tuple(view.shape) for name, view in views.items()}
        return replace(self, matrices=matrices, shapes=shapes)

    def tie(self, tensors: MutableMapping[str, Weight]) -> None:
        """Gives a tied tensor its second name, unless the file has a tensor of that name."""
        for name, original in self.tied.items():
            if original in tensors:
                tensors.setdefault(name, tensors[original])

    def check(self, tensors: Mapping[str, Weight], file_name: str) -> None:
        """Raises ValueError unless these are just the tensors that the config calls for."""
        if missing := [name for name in self.shapes if name not in tensors]:
            raise ValueError(f"{file_name} lacks {len(missing)} weights, such as {missing[0]}")
        for name, weight in tensors.items():
            if name not in self.shapes:
                raise ValueError(f"{file_name} has {name}, for which the config has no place")
            if tuple(weight.shape) != self.shapes[name]:
                raise ValueError(
                    f"{name} in {file_name} has the shape {list(weight.shape)}, "
                    f"but the config calls for {list(self.shapes[name])}"
                )


def make_skeleton(config: Any, attention: str, *, split_experts: bool = True) -> Skeleton:
    """Builds the model of `config`, whose layers will call the registered function `attention`.

    With `split_experts`, each expert has matrices of its own, as `<experts>.0.up_proj`, which may
    be quantised. Without, a layer's experts are stacked in dense tensors, as transformers has them.
    """
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(
            deepcopy(config), dtype=torch.float32, attn_implementation=attention
        )
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
            model._init_weights(module)  # as `from_pretrained` fills them
    avoid_host_reads(model)
    matrices = linear_layers(model)
    shapes = {name: tuple(tensor.shape) for name, tensor in take_parameters(model).items()}
    skeleton = Skeleton(model.eval(), matrices, shapes, dict(model.all_tied_weights_keys))
    return skeleton.with_split_experts() if split_experts else skeleton


def linear_layers(model: Any) -> list[str]:
    return [path for path, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]


def expert_modules(model: Any) -> list[str]:
    """Gives the path of each module that holds a layer's experts."""
    return [path for path, _ in model.named_modules() if path.endswith(".experts")]


def stacks_in(model: Any, tensors: Mapping[str, object]) -> list[str]:
    """Gives the names of those of `tensors` that each hold all experts of a layer."""
    names = (f"{path}.{stack}" for path in expert_modules(model) for stack in STACKS)
    return [name for name in names if name in tensors]


def split_stack(model: Any, name: str, stack: Tensor) -> dict[str, Tensor]:
    """Gives views of each expert's matrices, as [outputs, inputs], or biases, expert by expert."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    key = "bias" if leaf.endswith("_bias") else "weight"
    if key == "weight" and is_transposed(module):
        stack = stack.mT
    parts = {leaf.removesuffix("_bias"): stack}
    if leaf.startswith("gate_up_proj"):
        is_interleaved = not getattr(module, "is_concatenated", True)
        gate, up = (stack[:, 0::2], stack[:, 1::2]) if is_interleaved else stack.chunk(2, 1)
        parts = {"gate_proj": gate, "up_proj": up}
    return {
        f"{path}.{index}.{layer}.{key}": view
        for index, views in enumerate(zip(*parts.values(), strict=True))
        for layer, view in zip(parts, views, strict=True)
    }


def is_transposed(experts: Any) -> bool:
    """Tells whether a module stacks its experts as [inputs, outputs]. Llama 4's does not say."""
    return getattr(experts, "is_transposed", "Llama4" in type(experts).__name__)


def layers_of(names: Iterable[str]) -> list[str]:
    """Gives the paths of the layers whose weights are among the tensors `names`."""
    return [name.removesuffix(".weight") for name in names if name.endswith(".weight")]


def take_parameters(model: Any) -> dict[str, Tensor]:
    """Takes all that a checkpoint holds out of a model: parameters and persistent buffers.

    Every linear layer's matrix comes as [outputs, inputs].
    """
    tensors = {}
    for name, tensor in model.state_dict().items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        tensors[name] = tensor.t() if type(module) is Conv1D else tensor
        setattr(module, leaf, None)
    return tensors


def avoid_host_reads(model: Any) -> None:
    """Stops the model from reading its inputs on the host, which no graph can capture."""
    model.config.pad_token_id = None  # GPT-2 would look for it, to warn
    # Of a RoPE that follows the batch's largest position, we serve only the first range.
    for module in model.modules():
        if isinstance(kind := getattr(module, "rope_type", None), dict):  # by the kind of layer
            module.rope_type = dict.fromkeys(kind, "default")
        elif kind:
            module.rope_type = "default"
