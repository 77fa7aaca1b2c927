"""Cuts the tensors that hold all experts of a layer, dense or quantised, into each expert's."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from specfleet_workers.engine.weights.safetensors.files import MappedTensor
from specfleet_workers.engine.weights.safetensors.layer import FLOATS
from specfleet_workers.engine.weights.skeleton import expert_modules, is_transposed, split_stack

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:[._](\w+))?")
# By what follows a stack's name: the key under which a single matrix would have the same.
_KEYS = {
    None: "weight",
    "blocks": "weight_packed",  # gpt-oss's MXFP4
    "scales": "weight_scale",
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
}


def has_dense_stacks(tensors: Mapping[str, MappedTensor], shapes: Mapping[str, object]) -> bool:
    """Tells whether all experts are as transformers has them, which is as in `shapes`."""
    return all(
        name in shapes and tensor.values.dtype in FLOATS
        for name, tensor in tensors.items()
        if ".experts." in name
    )


def unstack(tensors: Mapping[str, MappedTensor], model: Any) -> Iterator[tuple[str, MappedTensor]]:
    """Gives the tensors by name, with views such as `experts.0.up_proj.weight` for each stack."""
    paths = set(expert_modules(model))
    for name, tensor in tensors.items():
        if not (match := _STACK.fullmatch(name)) or match[1] not in paths:
            yield name, tensor
            continue
        path, stack, suffix = match.groups()
        key = _KEYS.get(suffix, suffix)
        values = tensor.values
        if values.dim() < 2 + (key != "bias") or values[0].numel() == 1:
            raise ValueError(
                f"{tensor} has the shape {list(values.shape)}, which is not one for each of an "
                "expert's outputs or blocks"
            )
        if suffix in ("blocks", "scales"):  # these lie as [outputs, inputs] in any model
            values = values.flatten(2)
            values = values.mT if is_transposed(model.get_submodule(path)) else values
        leaf = f"{stack}_bias" if key == "bias" else stack
        for view_name, view in split_stack(model, f"{path}.{leaf}", values).items():
            layer = view_name.rpartition(".")[0]
            in_file = tensor.name.rpartition(".experts.")[0] + ".experts" + layer.removeprefix(path)
            yield f"{layer}.{key}", tensor.part(f"{in_file}.{key}", view)
