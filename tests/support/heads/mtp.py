"""A tiny MTP layer in plain torch, which works out a whole text at once, and its files."""

import json
from copy import deepcopy
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import checkpoints, gguf_conversion, gguf_files, models

_NEXTN = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_SPECULATORS = {
    "mtp.layers.0.": "",
    "mtp.fc.": "input_proj.",
    "mtp.norm.": "final_layernorm.",
    "mtp.pre_fc_norm_embedding.": "token_layernorm.",
    "mtp.pre_fc_norm_hidden.": "hidden_layernorm.",
}


@lru_cache(maxsize=8)
@torch.no_grad()
def _last_states(target, texts):
    return models.stock_model(target).model(torch.tensor(texts), use_cache=False).last_hidden_state


class Mtp(nn.Module):
    """`body` is a model of one layer, whose embedding and output layer are not used."""

    def __init__(self, target, seed=1):
        super().__init__()
        self.target = target
        values = models.stock_model(target).config.to_diff_dict()
        values |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        self.body = models.model_of(values.pop("model_type"), values, seed)
        self.body.set_attn_implementation("eager")
        width = values["hidden_size"]
        self.fc = nn.Linear(2 * width, width, bias=False)
        for name in _NEXTN:
            setattr(self, name, norm := deepcopy(self.body.model.norm))
            nn.init.normal_(norm.weight, 0, 0.2)

    def forward(self, tokens, path):
        states = _last_states(self.target, (tuple(tokens[:-1]),))
        for size in range(len(path) + 1):
            outputs, logits = self._run(torch.tensor([[*tokens[1:], *path[:size]]]), states)
            states = torch.cat([states, outputs[:, -1:]], 1)
        return logits[0, -1]

    def guesses(self, texts, depth=3):
        """For training. A later step sees that step's keys of all earlier rows, which is close."""
        states = _last_states(self.target, tuple(map(tuple, texts.tolist())))
        for step in range(1, depth + 1):
            tokens = texts[:, step:-1]
            states, logits = self._run(tokens, states[:, : tokens.shape[1]])
            yield logits, texts[:, step + 1 :]

    def _run(self, tokens, states):
        target, body = models.stock_model(self.target), self.body.model
        embedded = self.pre_fc_norm_embedding(target.model.embed_tokens.weight.detach()[tokens])
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], -1))
        count = tokens.shape[1]
        cos_sin = body.rotary_emb(x, torch.arange(count)[None])
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        x = body.norm(body.layers[0](x, cos_sin, mask))
        return x, x @ target.lm_head.weight.detach().T

    def tensors(self, prefix="mtp.", split_experts=True):
        """Gives them by a checkpoint's names."""
        tensors = {}
        for name, tensor in self.state_dict().items():
            name = prefix + name.removeprefix("body.model.")
            path, _, stack = name.rpartition(".")
            if path.endswith(".experts") and split_experts:
                parts = stack.removesuffix("_proj").split("_")
                for index, matrix in enumerate(tensor):
                    for part, weight in zip(parts, matrix.chunk(len(parts)), strict=True):
                        tensors[f"{path}.{index}.{part}_proj.weight"] = weight
            elif not path.endswith(("embed_tokens", "lm_head")):
                tensors[name] = tensor
        return tensors

    def add_to(self, folder, shards=1, **options):
        """Puts the layer into a checkpoint, as Qwen does."""
        tensors = load_file(Path(folder, "model.safetensors")) | self.tensors(**options)
        checkpoints.save_tensors(tensors, Path(folder), shards)
        return str(folder)

    def save_as_speculators(self, folder):
        folder.mkdir()
        tensors = {
            name.replace(old, f"mtp_layers.0.{new}"): tensor
            for name, tensor in self.tensors(split_experts=False).items()
            for old, new in _SPECULATORS.items()
            if name.startswith(old)
        }
        save_file(tensors, folder / "model.safetensors")
        layers = models.stock_model(self.target).config.to_diff_dict()
        values = {"speculators_model_type": "mtp", "transformer_layer_config": layers}
        (folder / "config.json").write_text(json.dumps(values))
        return str(folder)

    def save_gguf(self, path, kind="F32", *, alone=False, tensors=(), **options):
        """Writes the target and the layer as llama.cpp's converter does, or the layer `alone`."""
        target = models.stock_model(self.target)
        depth = target.config.num_hidden_layers
        converted = gguf_files.converted(self.body)
        layer = {name: t for name, t in converted.items() if name.startswith("blk.0.")} | {
            "blk.0.nextn.eh_proj.weight": self.fc.weight.detach(),
            "blk.0.nextn.shared_head_norm.weight": converted["output_norm.weight"],
        }
        for name, stored in _NEXTN.items():
            layer[f"blk.0.nextn.{stored}.weight"] = getattr(self, name).weight.detach() + 1
        left_out = (name for name in gguf_files.converted(target) if alone and "blk." in name)
        layer = {name.replace("blk.0.", f"blk.{depth}."): t for name, t in layer.items()}
        recurs = gguf_conversion.sizes(target)["attention.recurrent_layers"]
        sizes = {
            "block_count": depth + 1,
            "nextn_predict_layers": 1,
            "attention.recurrent_layers": [*recurs, False],
        }
        architecture = gguf_conversion.architecture_of(target)
        metadata = {f"{architecture}.{key}": value for key, value in sizes.items()}
        tensors = dict.fromkeys(left_out) | layer | dict(tensors)
        return gguf_files.save(target, path, kind, metadata=metadata, tensors=tensors, **options)
