"""MTP: one layer of the target's kind, between the target's own embedding and output layer."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from specfleet_common.model.heads.mtp import MtpCard
from specfleet_common.model.heads.mtp_files import MTP_PREFIX
from specfleet_workers.engine.batch import Attend, Taps
from specfleet_workers.engine.heads.attention import keys_and_values
from specfleet_workers.engine.heads.chain import LayerHead
from specfleet_workers.engine.heads.ends import Ends
from specfleet_workers.engine.heads.layers import empty_layers
from specfleet_workers.engine.heads.source import HeadSource
from specfleet_workers.engine.models.stock import fill_skeleton
from specfleet_workers.engine.weights.gguf.source import read_tensors
from specfleet_workers.engine.weights.packing import Packer
from specfleet_workers.engine.weights.safetensors.choosing import find_quantisation
from specfleet_workers.engine.weights.safetensors.files import Repository, map_files
from specfleet_workers.engine.weights.safetensors.modules import read_weights
from specfleet_workers.engine.weights.safetensors.names import is_unused

# The `speculators` package's names for the parts, and a checkpoint's.
_SPECULATORS_PARTS = {
    "input_proj": "fc",
    "token_layernorm": "pre_fc_norm_embedding",
    "hidden_layernorm": "pre_fc_norm_hidden",
    "final_layernorm": "norm",
}
_PARTS = (*(f"{part}." for part in _SPECULATORS_PARTS.values()), "layers.0.")


class MtpHead(LayerHead):
    """An MTP layer. Its state, like the target's that it starts from, has had its final norm."""

    def __init__(self, card: MtpCard, packer: Packer, target: Ends) -> None:
        config = card.config
        self.name = card.name
        self.taps = Taps(card.taps)
        self.dtype = packer.dtype
        self.head_dim = config.head_dim
        self.state_width = config.hidden_size
        self.slot_width = config.hidden_size + 2 * config.num_key_value_heads * config.head_dim
        self._model = fill_skeleton(packer)
        self._target = target

    def states(self, hidden: Tensor) -> Tensor:
        return hidden

    def keys(self, tokens: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        layer = self._model.layers[0]
        x = layer.input_layernorm(self._joined(tokens, states))
        return keys_and_values(layer.self_attn, x, self._model.rotary_emb(x, positions[None]))

    def layer(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        x = self._joined(tokens, states)[None]
        cos_sin = self._model.rotary_emb(x, positions[None])
        x = self._model.layers[0](x, position_embeddings=cos_sin, attend=attend)
        x = self._model.norm(x[0])
        return x, x

    def logits(self, x: Tensor, wanted: int | None) -> Tensor:
        return self._target.logits(x, wanted)

    def _joined(self, tokens: Tensor, states: Tensor) -> Tensor:
        model = self._model
        embedded = model.pre_fc_norm_embedding(self._target.embed(tokens))
        joined: Tensor = model.fc(torch.cat([embedded, model.pre_fc_norm_hidden(states)], 1))
        return joined


def open_mtp(card: MtpCard) -> HeadSource:
    model = _skeleton(card.config)
    if card.gguf:
        return HeadSource(model, read_tensors(card.gguf), card.gguf["fc.weight"].stored.path.name)
    repository = Repository(card.name, card.revision)
    if card.files:
        file_name = " and ".join(card.files)
        paths = [Path(repository.find(file) or file) for file in card.files]
        mapped = map_files(paths, _names_in_checkpoint)
    else:
        file_name, mapped = repository.map_checkpoint(["model"], _names_in_speculators)
    quantisation = find_quantisation(card.config, repository)
    return HeadSource(model, read_weights(model, mapped, quantisation), file_name)


def _names_in_checkpoint(names: Collection[str]) -> dict[str, str]:
    """Leaves out any further layers, and any copies of the target's embedding and output layer."""
    inner = {name: name[match.end() :] for name in names if (match := MTP_PREFIX.match(name))}
    return {old: new for old, new in inner.items() if new.startswith(_PARTS) and not is_unused(new)}


def _names_in_speculators(names: Collection[str]) -> dict[str, str]:
    renamed = {}
    for name in names:
        if (inner := name.removeprefix("mtp_layers.0.")) != name:
            part, _, rest = inner.partition(".")
            renamed[name] = f"{_SPECULATORS_PARTS.get(part, f'layers.0.{part}')}.{rest}"
    return renamed


def _skeleton(config: Any) -> Any:
    model = empty_layers(config)
    width = config.hidden_size
    with torch.device("meta"):
        model.fc = nn.Linear(2 * width, width, bias=False)
        model.pre_fc_norm_embedding = type(model.norm)(width, config.rms_norm_eps)
        model.pre_fc_norm_hidden = type(model.norm)(width, config.rms_norm_eps)
    return model
