"""DFlash: a block of masks after the root attends to the text, and gives a guess at each place."""

import torch
from torch import Tensor

from specfleet_common.drafting.tree import TokenPath
from specfleet_common.model.heads.dflash import DFlashCard
from specfleet_workers.engine.batch import Batch, Taps
from specfleet_workers.engine.head import Head, Stem
from specfleet_workers.engine.heads.attention import attend, by_head
from specfleet_workers.engine.heads.ends import Ends
from specfleet_workers.engine.heads.speculator_ends import SpeculatorEnds
from specfleet_workers.engine.heads.speculator_layer import Rotary, SpeculatorLayer, pack_norm
from specfleet_workers.engine.transfer import upload
from specfleet_workers.engine.weights.packing import Packer


class DFlashHead(Head):
    """A DFlash head. Its guess at a place does not depend on the tokens that lead there.

    A slot holds each layer's key and value, which all come from one mix of the target's tapped
    states. A stem's memo has a row of logits for each depth.
    """

    def __init__(self, card: DFlashCard, packer: Packer, target: Ends) -> None:
        self._config = config = card.config
        self._is_window_fixed = card.is_speculators
        self._layer_width = 2 * config.num_key_value_heads * config.head_dim
        self._dtype = packer.dtype
        self.name = card.name
        self.taps = Taps(card.taps, norms_last=card.norms_last)
        self.slot_width = config.num_hidden_layers * self._layer_width
        self.block = config.block_size - (not config.sample_from_anchor)
        self._rotary = Rotary(config, packer)
        self._ends = SpeculatorEnds(config, packer, target)
        self._layers = [SpeculatorLayer(n, packer, config) for n in range(config.num_hidden_layers)]
        (self._mix,) = packer.pack([["fc"]])
        self._mix_norm = pack_norm("hidden_norm", packer, config)
        self._final_norm = pack_norm("norm", packer, config)

    def absorb(self, batch: Batch, hidden: Tensor) -> None:
        mixed = self._mix_norm(self._mix(hidden.to(self._dtype)))
        turn = self._rotary.at(batch.tensors.positions)
        stored = torch.cat([layer.keys(mixed, turn) for layer in self._layers], 1)
        batch.cache.write_head(batch.tensors.slots, 0, stored)

    def step(
        self, asked: dict[Stem, list[TokenPath]], wanted: int | None, tokens: Tensor | None = None
    ) -> Tensor:
        if new := [stem for stem in asked if stem.memo is None]:
            blocks = self._logits(self._run_blocks(new), wanted).split(self.block)
            for stem, logits in zip(new, blocks, strict=True):
                stem.memo = logits
        return torch.stack(
            [stem.memo[len(path)] for stem, paths in asked.items() for path in paths]
        )

    def _run_blocks(self, stems: list[Stem]) -> Tensor:
        """Gives the output layer's inputs: `block` rows for each stem."""
        config = self._config
        size = config.block_size
        tokens = [t for stem in stems for t in (stem.root, *[config.mask_token_id] * (size - 1))]
        places = [stem.position + offset for stem in stems for offset in range(size)]
        rows = upload([tokens, places], stems[0].cache.device)
        x = self._ends.embed(rows[0]) * config.input_embedding_scale
        turn = self._rotary.at(rows[1])
        sights = {w: [self._sight(stem, w) for stem in stems] for w in set(config.windows)}
        for index, (layer, window) in enumerate(zip(self._layers, config.windows, strict=True)):
            normed = layer.input_norm(x)
            columns = slice(index * self._layer_width, (index + 1) * self._layer_width)
            queries = layer.queries(normed, turn).split(size, 1)
            keys = layer.keys(normed, turn).split(size)
            attended = []
            for stem, q, stored, sight in zip(stems, queries, keys, sights[window], strict=True):
                slots, visible = sight
                text = stem.cache.head_slots[:, columns][slots].to(self._dtype)
                kv = by_head(torch.cat([text, stored]), config.head_dim)
                attended.append(attend(q, *kv, config.head_dim**-0.5, visible))
            x = layer.finish(x, torch.cat(attended))
        return self._final_norm(x.unflatten(0, (-1, size))[:, -self.block :].flatten(0, 1))

    def _sight(self, stem: Stem, window: int | None) -> tuple[Tensor, Tensor | None]:
        """Gives the slots that a layer reads, and which of those and of its block each row sees."""
        is_causal = bool(window) if self._config.is_causal is None else self._config.is_causal
        slots = stem.slots[-window:] if window else stem.slots
        slides = bool(window) and not self._is_window_fixed
        if not (is_causal or slides):
            return slots, None
        places = torch.arange(-len(slots), self._config.block_size, device=slots.device)
        ages = places[len(slots) :, None] - places
        visible = ages.abs() < window if window and slides else ages >= 0
        return slots, visible & (ages >= 0) if is_causal else visible

    def _logits(self, x: Tensor, wanted: int | None) -> Tensor:
        logits = self._ends.logits(x, wanted)
        if (multiplier := self._config.output_multiplier) != 1:
            logits = logits * multiplier
        if cap := self._config.final_logit_softcapping:
            logits = torch.where(logits.isinf(), logits, (logits / cap).tanh() * cap)
        return logits
