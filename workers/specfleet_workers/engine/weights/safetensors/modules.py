"""Reads mapped tensors as the weights of a skeleton's modules, quantised or not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import nn
from transformers import Conv1D

from specfleet_common.model.quantisation import (
    Awq,
    CompressedWeights,
    Fp8,
    Gptq,
    Mxfp4,
    Quantisation,
)
from specfleet_workers.engine.weights.quantised import QuantisedMatrix, Weight
from specfleet_workers.engine.weights.safetensors.compressed import read_compressed, read_fp8
from specfleet_workers.engine.weights.safetensors.files import MappedTensor
from specfleet_workers.engine.weights.safetensors.gptq import read_awq, read_gptq
from specfleet_workers.engine.weights.safetensors.layer import FLOATS, Layer, check_dtype
from specfleet_workers.engine.weights.safetensors.stacks import unstack
from specfleet_workers.engine.weights.skeleton import Skeleton

_MXFP4 = CompressedWeights(type="float", num_bits=4, group_size=32)


def read_weights(
    model: nn.Module, mapped: Mapping[str, MappedTensor], quantisation: Quantisation | None
) -> dict[str, Weight]:
    """Gives the weights of a head, which still has its empty parameters, with any experts split."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    reader = ModuleReader(Skeleton(model, [], shapes, {}).with_split_experts(), quantisation)
    modules = by_module(dict(unstack(mapped, model))).items()
    return {name: weight for pair in modules for name, weight, _ in reader.read(*pair)}


def by_module(mapped: Mapping[str, MappedTensor]) -> dict[str, dict[str, MappedTensor]]:
    modules: dict[str, dict[str, MappedTensor]] = defaultdict(dict)
    for name, tensor in mapped.items():
        path, _, key = name.rpartition(".")
        modules[path][key] = tensor
    return modules


class ModuleReader:
    """Makes a module's weights of its tensors. `Skeleton.check` refuses any that have no place."""

    def __init__(self, expected: Skeleton, quantisation: Quantisation | None) -> None:
        self._shapes = expected.shapes
        self._modules = dict(expected.model.named_modules())
        self._quantisation = quantisation

    def read(
        self, path: str, tensors: dict[str, MappedTensor]
    ) -> Iterator[tuple[str, Weight, list[MappedTensor]]]:
        """Yields each weight, between its name and the tensors that it is read from."""
        shapes, module = self._shapes, self._modules.get(path)
        mapped = [tensors[key] for key in sorted(tensors)]
        if len(shapes.get(name := f"{path}.weight", ())) == 2 and (codes := _codes_in(tensors)):
            outputs, inputs = shapes[name]
            layer = Layer(codes.name.rpartition(".")[0], outputs, inputs, tensors, codes.file_name)
            yield name, self._read_matrix(layer, module), mapped
            # AutoGPTQ writes a bias of zeros for a layer that has none.
            bias = tensors.get("bias")
            if bias and f"{path}.bias" not in shapes and not bias.values.float().any():
                del tensors["bias"]
        for key, tensor in tensors.items():
            if (name := f"{path}.{key}") in shapes:
                check_dtype(tensor, FLOATS)
            is_turned = isinstance(module, Conv1D) and tensor.values.dim() == 2
            yield name, tensor.values.t() if is_turned else tensor.values, [tensor]
        for tensor in mapped:
            tensor.drop_pages()

    def _read_matrix(self, layer: Layer, module: nn.Module | None) -> QuantisedMatrix:
        config = self._quantisation
        if config is None:
            raise ValueError(f"{layer} is quantised, but config.json does not say how")
        if isinstance(config, Gptq):
            return read_gptq(layer, config)
        if isinstance(config, Awq):
            return read_awq(layer, config)
        if isinstance(config, Fp8):
            return read_fp8(layer, config)
        if isinstance(config, Mxfp4):
            return read_compressed(layer, _MXFP4)
        class_name = "Embedding" if isinstance(module, nn.Embedding) else "Linear"
        if not (scheme := config.of_layer(layer.name, class_name)):
            raise ValueError(f"{layer} is quantised, but is in none of the config's groups")
        return read_compressed(layer, scheme)


def _codes_in(tensors: dict[str, MappedTensor]) -> MappedTensor | None:
    """Finds the tensor that holds a module's quantised weights, if they are."""
    if (weight := tensors.get("weight")) and weight.values.dtype not in FLOATS:
        return weight
    return tensors.get("qweight") or tensors.get("weight_packed")
