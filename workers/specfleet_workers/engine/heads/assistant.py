"""Gemma 4's assistant: layers without keys of their own, which guess from the root's position."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from specfleet_common.model.families import SLIDING
from specfleet_common.model.heads.assistant import AssistantCard, Clusters
from specfleet_workers.engine.batch import Batch, Taps
from specfleet_workers.engine.head import Stem
from specfleet_workers.engine.heads.attention import attend
from specfleet_workers.engine.heads.chain import Asked, ChainedHead, row_spans
from specfleet_workers.engine.heads.ends import Ends
from specfleet_workers.engine.heads.layers import empty_layers
from specfleet_workers.engine.heads.source import HeadSource
from specfleet_workers.engine.models.stock import fill_skeleton
from specfleet_workers.engine.transfer import upload
from specfleet_workers.engine.weights.gguf.source import read_tensors
from specfleet_workers.engine.weights.packing import Packer
from specfleet_workers.engine.weights.safetensors.choosing import find_quantisation
from specfleet_workers.engine.weights.safetensors.files import Repository
from specfleet_workers.engine.weights.safetensors.modules import read_weights
from specfleet_workers.engine.weights.safetensors.names import is_unused

_CENTROIDS = "masked_embedding.centroids.weight"
_ORDERING = "masked_embedding.token_ordering"
_SPARE_KV = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")
# Each row copies the output weights of its clusters, which take 4 MB in Google's heads.
_CLUSTERED_ROWS = 8


class AssistantHead(ChainedHead):
    """An assistant. Every node of a tree stands at the root's position and sees the same keys."""

    def __init__(self, card: AssistantCard, packer: Packer, target: Ends) -> None:
        self.name = card.name
        self.taps = Taps(card.taps, all_rows=False)
        self.dtype = packer.dtype
        self.state_width = card.target_width
        self.slot_width = card.target_width
        self._card = card
        self._target = target
        self._embed_scale = torch.tensor(card.target_width**0.5).to(packer.device, packer.dtype)
        self._ends = Ends(packer.made, "lm_head", target.vocab_size)
        self._clustered = card.clusters and _ClusteredOutputs(card.clusters, packer, self._ends)
        self._model = fill_skeleton(packer)

    def absorb(self, batch: Batch, hidden: Tensor) -> None:
        rows = batch.tensors.logit_rows  # a tree grows from one of these
        batch.cache.write_head(batch.tensors.slots[rows], 0, hidden[rows])

    def forward(self, asked: Asked, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        model = self._model
        kinds = self._card.config.layer_types
        spans = row_spans(asked)

        def attend_all(index: int, q: Tensor, _k: Any, _v: Any, scale: float, *_: Any) -> Tensor:
            parts = (
                attend(q[:, rows], *self._keys(stem)[kinds[index]], scale, None)
                for stem, rows in zip(asked, spans, strict=True)
            )
            return torch.cat(list(parts))

        embedded = self._target.embed(tokens) * self._embed_scale
        x = model.pre_projection(torch.cat([embedded, states], 1))[None]
        roots = upload([stem.position for stem, paths in asked.items() for _ in paths], x.device)
        cos_sin = {kind: model.model.rotary_emb(x, roots[None], kind) for kind in set(kinds)}
        unread = dict.fromkeys(kinds, (x, x))  # which transformers hands on to `attend_all`
        for layer, kind in zip(model.model.layers, kinds, strict=True):
            x = layer(
                x, shared_kv_states=unread, position_embeddings=cos_sin[kind], attend=attend_all
            )
        x = model.model.norm(x[0])
        return model.post_projection(x), x

    def logits(self, x: Tensor, wanted: int | None) -> Tensor:
        if self._clustered:
            return torch.cat([self._clustered(rows) for rows in x.split(_CLUSTERED_ROWS)])
        return self._ends.logits(x, wanted)

    def _keys(self, stem: Stem) -> dict[str, tuple[Tensor, Tensor]]:
        """Copies the target's keys and values, by the kind of layer, once for each tree."""
        if stem.memo.keys is None:
            # transformers' window takes in both its ends, counted from the last token with keys.
            recent = stem.slots[-self._card.config.sliding_window - 1 :]
            stem.memo.keys = {}
            for kind, layer in self._card.kv_layers.items():
                pair = stem.cache.read(layer, recent if kind == SLIDING else stem.slots)
                stem.memo.keys[kind] = tuple(part.to(self.dtype) for part in pair)
        keys: dict[str, tuple[Tensor, Tensor]] = stem.memo.keys
        return keys


class _ClusteredOutputs:
    """An output layer that scores only the tokens of the clusters whose centroids score best."""

    def __init__(self, clusters: Clusters, packer: Packer, ends: Ends) -> None:
        self._num_chosen = clusters.num_chosen
        self._centroids = packer.place(_CENTROIDS)
        self._members = packer.place(_ORDERING, torch.long).view(clusters.count, -1)
        self._ends = ends

    def __call__(self, x: Tensor) -> Tensor:
        """Gives every other token 1 less than the row's lowest score, as transformers does."""
        chosen = (x @ self._centroids.T).topk(self._num_chosen).indices
        tokens = self._members[chosen].flatten(1)
        weights = self._ends.embed(tokens.flatten()).unflatten(0, tokens.shape)
        scores = (weights @ x[..., None])[..., 0].float()
        logits: Tensor = (scores.amin(1, keepdim=True) - 1).repeat(1, self._members.numel())
        return logits.scatter_(1, tokens, scores)[:, : self._ends.vocab_size]


def open_assistant(card: AssistantCard) -> HeadSource:
    model = _skeleton(card)
    if card.gguf:
        file_name = card.gguf["lm_head.weight"].stored.path.name
        return HeadSource(model, read_tensors(card.gguf), file_name)
    repository = Repository(card.name, card.revision)
    file_name, mapped = repository.map_checkpoint(["model"], lambda names: _names(card, names))
    ordering = mapped.pop(_ORDERING, None)
    tensors = read_weights(model, mapped, find_quantisation(card.config, repository))
    if ordering:
        tensors[_ORDERING] = tokens = ordering.values.long()
        # On a GPU, a token outside the table would be the end of the process.
        if not tokens.flatten().sort().values.equal(torch.arange(card.config.vocab_size)):
            raise ValueError(f"{ordering} does not list each token once")
    return HeadSource(model, tensors, file_name)


def _names(card: AssistantCard, names: Collection[str]) -> dict[str, str]:
    """Its embedding serves only as the output layer, if that is tied to it."""
    is_tied = not any(name.startswith("lm_head.") for name in names)
    is_used = {"model.embed_tokens.": is_tied, "masked_embedding.": card.clusters}
    spare = tuple(prefix for prefix, used in is_used.items() if not used)
    return {
        name: name.replace("model.embed_tokens.", "lm_head.")
        for name in names
        if not (name.startswith(spare) or _SPARE_KV.search(name) or is_unused(name))
    }


def _skeleton(card: AssistantCard) -> Any:
    config = card.config
    width = config.hidden_size
    model: Any = nn.Module()
    model.config = config
    model.model = empty_layers(config)
    with torch.device("meta"):
        model.pre_projection = nn.Linear(2 * card.target_width, width, bias=False)
        model.post_projection = nn.Linear(width, card.target_width, bias=False)
        model.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        if card.clusters:  # whose tables are looked up, and never rounded
            model.lm_head = nn.Embedding(config.vocab_size, width)
            model.masked_embedding = nn.Module()
            model.masked_embedding.centroids = nn.Embedding(card.clusters.count, width)
            model.masked_embedding.token_ordering = nn.Buffer(torch.empty(config.vocab_size))
    return model
