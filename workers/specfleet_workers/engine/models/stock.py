"""Runs transformers' own model class, with our kernels and our attention inside it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from specfleet_workers.engine.batch import Attend, Taps, Tensors
from specfleet_workers.engine.models.delta_net import replace_delta_nets
from specfleet_workers.engine.models.embedding import scaled_embedding
from specfleet_workers.engine.models.experts import PackedExperts
from specfleet_workers.engine.models.quirks import mend_quirks
from specfleet_workers.engine.weights.experts import split_experts
from specfleet_workers.engine.weights.packing import Linear, Packer
from specfleet_workers.engine.weights.skeleton import expert_modules
from specfleet_workers.engine.weights.source import matrix_sizes

ATTENTION = "specfleet"  # the name of `_attention` in transformers' registry

# What a layer may pass to its attention with no effect on ours. Windows come from `layer_states`.
_INERT_OPTIONS = {
    *("sliding_window", "position_ids", "is_causal", "walks", "use_cache", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


class StockModel:
    """A `Model` for any family: the source's skeleton, filled with packed weights."""

    def __init__(self, packer: Packer, taps: Taps) -> None:
        if packer.source.skeleton.config.model_type == "llama4_text":
            packer.source = split_experts(packer.source)  # its stacks run every expert on every row
        self._model = fill_skeleton(packer)
        self._taps = list(taps.layers)
        if not taps.norms_last:
            self._model.config.tie_last_hidden_states = False
        replace_delta_nets(self._model)
        mend_quirks(self._model)
        self._model.to(packer.device)  # the buffers that those add

    def __call__(self, tensors: Tensors, attend: Attend) -> Tensor:
        output = self._model(
            input_ids=tensors.tokens[None],
            position_ids=tensors.positions[None],
            use_cache=False,
            logits_to_keep=tensors.logit_rows,
            output_hidden_states=bool(self._taps) and self._taps,
            attend=attend,
            walks=tensors.walks,
        )
        tensors.tapped[:] = [output.hidden_states[index][0] for index in self._taps]
        logits: Tensor = output.logits[0]
        return logits


def fill_skeleton(packer: Packer) -> Any:
    """Gives the source's skeleton, on the device, with packed weights in its modules."""
    model = packer.source.skeleton
    sizes = matrix_sizes(packer.source)
    for path in expert_modules(model):
        if f"{path}.0.down_proj" in sizes:
            model.get_submodule(path).forward = PackedExperts(path, packer)
    # Largest first: its float32 copy then comes while the least is in memory.
    left = (path for path in sizes if f"{path}.weight" in packer.source.tensors)
    paths = sorted(left, key=lambda path: -sizes[path])
    for path, linear in zip(paths, packer.pack([[path] for path in paths]), strict=True):
        model.set_submodule(path, _PackedLayer(linear, packer))
    # In 16 bits, some routers would choose other experts.
    in_float32 = tuple(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    for key in list(packer.source.tensors):
        path, _, name = key.rpartition(".")
        if isinstance(module := model.get_submodule(path), nn.Embedding):
            model.set_submodule(path, _PackedLayer(scaled_embedding(path, packer), packer))
        else:
            tensor = packer.place(key, torch.float32 if key.endswith(in_float32) else None)
            setattr(module, name, nn.Parameter(tensor, requires_grad=False))
    return model.to(packer.device)  # its buffers


class _PackedLayer(nn.Module):
    """A packed matrix or embedding, in the place of transformers' module."""

    def __init__(self, linear: Linear, packer: Packer) -> None:
        super().__init__()
        self.forward = linear
        # Some families ask a layer's weight for its dtype or device.
        self.weight = torch.empty(0, dtype=packer.dtype, device=packer.device)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, None]:
    """Hands a layer's attention to the `attend` that the model was called with.

    Raises ValueError for a mask or an option that it would have to ignore.
    """
    options |= {"attention_mask": attention_mask, "dropout": dropout or None}
    for name, option in options.items():
        if option is not None and name not in _INERT_OPTIONS:
            raise ValueError(f"{type(module).__name__} attends with {name}, which is not supported")
    output = attend(module.layer_idx, query[0], key[0], value[0], scaling, softcap, s_aux)
    return output[None].contiguous(), None


AttentionInterface.register(ATTENTION, _attention)
