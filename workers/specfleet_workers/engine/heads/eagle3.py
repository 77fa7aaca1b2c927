"""EAGLE-3: one layer, whose attention takes a token's embedding beside the state."""

import torch
from torch import Tensor

from specfleet_common.model.heads.eagle3 import Eagle3Card
from specfleet_workers.engine.batch import Attend, Taps
from specfleet_workers.engine.heads.attention import by_head
from specfleet_workers.engine.heads.chain import LayerHead
from specfleet_workers.engine.heads.ends import Ends
from specfleet_workers.engine.heads.speculator_ends import SpeculatorEnds
from specfleet_workers.engine.heads.speculator_layer import Rotary, SpeculatorLayer, pack_norm
from specfleet_workers.engine.weights.packing import Packer


class Eagle3Head(LayerHead):
    """An EAGLE-3 head. A token's state is a mix of the target's tapped ones."""

    def __init__(self, card: Eagle3Card, packer: Packer, target: Ends) -> None:
        self._config = config = card.config
        self.name = card.name
        self.taps = Taps(card.taps, norms_last=card.norms_last)
        self.dtype = packer.dtype
        self.head_dim = config.head_dim
        self.window = config.windows[0]
        self.is_window_fixed = card.is_speculators
        self.state_width = config.hidden_size
        self.slot_width = config.hidden_size + 2 * config.num_key_value_heads * config.head_dim
        self._rotary = Rotary(config, packer)
        self._ends = SpeculatorEnds(config, packer, target)
        self._layer = SpeculatorLayer(0, packer, config)
        self._mix = packer.pack([["fc"]])[0] if config.use_aux_hidden_state else None
        self._taps_norm = pack_norm("input_norm", packer, config)
        self._tap_norms = [pack_norm(f"fc_norm.{n}", packer, config) for n in range(len(card.taps))]
        self._state_norm = pack_norm("layers.0.hidden_norm", packer, config)
        self._final_norm = pack_norm("norm", packer, config)

    def states(self, hidden: Tensor) -> Tensor:
        hidden = self._taps_norm(hidden.to(self.dtype))
        if self._config.fc_norm:
            pairs = zip(self._tap_norms, hidden.chunk(len(self._tap_norms), 1), strict=True)
            hidden = torch.cat([norm(tapped) for norm, tapped in pairs], 1)
        return self._mix(hidden) if self._mix else hidden

    def keys(self, tokens: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        return self._layer.keys(self._joined(tokens, states), self._rotary.at(positions))

    def layer(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        layer = self._layer
        x = self._joined(tokens, states)
        turn = self._rotary.at(positions)
        keys, values = by_head(layer.keys(x, turn), self.head_dim)
        attended = attend(0, layer.queries(x, turn), keys, values, self.head_dim**-0.5, None, None)
        residual = x[:, self.state_width :] if self._config.norm_before_residual else states
        x = layer.finish(residual, attended)
        output = self._final_norm(x)
        return output if self._config.norm_output else x, output

    def logits(self, x: Tensor, wanted: int | None) -> Tensor:
        return self._ends.logits(x, wanted)

    def _joined(self, tokens: Tensor, states: Tensor) -> Tensor:
        embedded = self._layer.input_norm(self._ends.embed(tokens))
        return torch.cat([embedded, self._state_norm(states)], 1)
