"""Runs transformers' own model class, with our kernels and our attention inside it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from specfleet_common.model.families import family_of
from specfleet_workers.engine.batch import Attend, Tensors
from specfleet_workers.engine.weights.packing import Linear, Packer
from specfleet_workers.engine.weights.source import matrix_sizes

ATTENTION = "specfleet"  # the name of `_attention` in transformers' registry


class StockModel:
    """A `Model` for any family: the source's skeleton, filled with packed weights."""

    def __init__(self, packer: Packer) -> None:
        model = packer.source.skeleton
        sizes = matrix_sizes(packer.source)
        # Largest first: its float32 copy then comes while the least is in memory.
        paths = sorted(sizes, key=lambda path: -sizes[path])
        for path, linear in zip(paths, packer.pack([[path] for path in paths]), strict=True):
            model.set_submodule(path, _PackedLayer(linear))
        for key in list(packer.source.tensors):
            path, _, name = key.rpartition(".")
            if isinstance(module := model.get_submodule(path), nn.Embedding):
                model.set_submodule(path, _PackedLayer(_embedding(path, packer)))
            else:
                setattr(module, name, nn.Parameter(packer.place(key), requires_grad=False))
        self._model = model.to(packer.device)  # its buffers

    def __call__(self, tensors: Tensors, attend: Attend) -> Tensor:
        logits: Tensor = self._model(
            input_ids=tensors.tokens[None],
            position_ids=tensors.positions[None],
            use_cache=False,
            logits_to_keep=tensors.logit_rows,
            attend=attend,
        ).logits
        return logits[0]


class _PackedLayer(nn.Module):
    """A packed matrix or embedding, in the place of transformers' module."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.forward = linear


def _embedding(path: str, packer: Packer) -> Linear:
    embed = packer.embedding(path)
    if not family_of(config := packer.source.skeleton.config).scales_embedding:
        return embed
    scale = torch.tensor(config.hidden_size**0.5).to(packer.device, packer.dtype)
    return lambda tokens: embed(tokens) * scale


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Hands a layer's attention to the `attend` that the model was called with."""
    scale, softcap = options["scaling"], options.get("softcap")
    output = options["attend"](module.layer_idx, query[0], key[0], value[0], scale, softcap)
    return output[None], None


AttentionInterface.register(ATTENTION, _attention)
