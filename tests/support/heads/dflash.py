"""A tiny DFlash head in plain torch, which works out a whole text at once."""

import torch
from torch import nn

from tests.support import models
from tests.support.heads.speculator import Layer, Speculator, norm, write

MASK = 1


class DFlash(Speculator):
    """`taps` are as transformers numbers hidden states, and `windows` has one for each layer.

    `layout` is "z-lab" or "speculators". `options` are those of its config.
    """

    def __init__(
        self,
        target,
        taps,
        num_outputs=300,
        seed=0,
        *,
        layout="z-lab",
        ends=(),
        width=None,
        rope=None,
        windows=(None, None),
        has_bias=False,
        block_size=5,
        **options,
    ):
        super().__init__(target, taps, num_outputs, seed, ends, width, rope)
        self.layout = layout
        self.windows = windows
        self.block_size = block_size
        self.options = options
        self.layers = nn.ModuleList(Layer(self.width, self.width, True, has_bias) for _ in windows)
        self.fc = nn.Linear(len(taps) * self.target_width, self.width, bias=False)
        self.hidden_norm = norm(self.width)
        self.randomise()

    def save(self, folder, **changes):
        layer = self.layer_values(self.windows) | {"model_type": "qwen3"}
        if self.layout == "speculators":
            values = self.speculators_values("dflash", layer)
            values |= {"aux_hidden_state_layer_ids": self.taps, "mask_token_id": MASK}
        else:
            options = {"target_layer_ids": [tap - 1 for tap in self.taps], "mask_token_id": MASK}
            values = layer | {"architectures": ["DFlashDraftModel"], "dflash_config": options}
            values["num_target_layers"] = models.stock_model(self.target).config.num_hidden_layers
            values["draft_vocab_size"] = len(self.tokens)
        values |= {"block_size": self.block_size} | self.options | changes
        return write(folder, values, self.weights())

    def save_gguf(self, path, kind="F32", **metadata):
        window = max(window or 0 for window in self.windows) or None
        values = {
            "block_size": self.block_size,
            "tokenizer.ggml.mask_token_id": MASK,
            "attention.sliding_window": window,
            "attention.sliding_window_pattern": window and list(map(bool, self.windows)),
            "attention.causal": self.options.get("is_causal") or None,
            "embedding_scale": self.options.get("input_embedding_scale"),
            "logit_scale": self.options.get("output_multiplier"),
            "final_logit_softcapping": self.options.get("final_logit_softcapping"),
        }
        return self.write_gguf(path, "dflash", values | metadata, kind)

    def forward(self, tokens, path):
        texts = torch.tensor([tokens])
        return self._blocks(texts, torch.tensor([len(tokens) - 1]))[0, 0, len(path)]

    def guesses(self, texts):
        """For training."""
        roots = torch.arange(1, texts.shape[1] - self.block_size)
        logits = self._blocks(texts, roots)
        yield logits, texts[:, roots[:, None] + 1 + torch.arange(logits.shape[2])]

    def _blocks(self, texts, roots):
        """Gives [texts, roots, depths, tokens]. The blocks lie end to end, after the text."""
        options, size = self.options, self.block_size
        tapped = self.tapped(texts[:, :-1], norms_last=self.layout == "z-lab")
        text = self.hidden_norm(self.fc(torch.cat(tapped, -1)))
        tokens = torch.full((len(texts), len(roots), size), MASK)
        tokens[:, :, 0] = texts[:, roots]
        x = self.embed(tokens.flatten(1)) * options.get("input_embedding_scale", 1)
        root_of = roots.repeat_interleave(size)[:, None]
        rows = root_of + torch.arange(size).repeat(len(roots))[:, None]
        before = torch.arange(text.shape[1])
        places = torch.cat([before, rows[:, 0]])
        for layer, window in zip(self.layers, self.windows, strict=True):
            visible = torch.cat([before < root_of, root_of == root_of.T], 1)
            is_causal = window and not options.get("sliding_window_non_causal")
            if options.get("is_causal", is_causal):
                visible &= places <= rows
            if window and self.layout == "speculators":
                visible &= places >= root_of - window
            elif window:
                visible &= (places - rows).abs() < window
            sources = torch.cat([text, layer.input_layernorm(x)], 1)
            x = layer(x, sources, places, visible, self.rope)
        outputs = self.output(self.norm(x)) * options.get("output_multiplier", 1)
        if cap := options.get("final_logit_softcapping"):
            outputs = cap * torch.tanh(outputs / cap)
        first = 0 if options.get("sample_from_anchor") else 1
        return self.spread(outputs).unflatten(1, (-1, size))[:, :, first:]
