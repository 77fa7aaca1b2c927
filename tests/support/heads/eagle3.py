"""A tiny EAGLE-3 head in plain torch, which works out a whole text at once."""

import torch
from torch import nn

from tests.support.heads.speculator import Layer, Speculator, norm, write


class Eagle3(Speculator):
    """`flags` are those of its config. Without `taps`, it has no fc, and takes the last state."""

    def __init__(
        self,
        target,
        taps,
        num_outputs=96,
        seed=0,
        *,
        ends=("lm_head",),
        width=None,
        rope=None,
        vocab_size=300,
        window=None,
        layer="llama",
        has_bias=False,
        flags=(),
    ):
        super().__init__(target, taps or [-1], num_outputs, seed, ends, width, rope, vocab_size)
        self.window = window
        self.is_window_fixed = True  # as `speculators` trains it. `save_original` frees it
        self.model_type = layer
        self.flags = flags
        self.layers = nn.ModuleList([Layer(self.width, 2 * self.width, layer == "qwen3", has_bias)])
        self.layers[0].hidden_norm = norm(self.width)
        tapped = len(self.taps) * self.target_width
        self.fc = nn.Linear(tapped, self.width, bias=False) if taps else nn.Identity()
        self.input_norm = norm(tapped) if "norm_before_fc" in flags else nn.Identity()
        self.fc_norm = nn.ModuleList(
            norm(self.target_width) if "fc_norm" in flags else nn.Identity() for _ in self.taps
        )
        self.randomise()

    def save(self, folder):
        """Writes the layout of `speculators`."""
        layer = self.layer_values([self.window]) | {"model_type": self.model_type}
        values = self.speculators_values("eagle3", layer) | dict.fromkeys(self.flags, True)
        values["eagle_aux_hidden_state_layer_ids"] = self.taps
        return write(folder, values, self.weights())

    def save_original(self, folder, file_name="model.safetensors", **changes):
        """Writes SafeAILab's layout, whose config is a Llama's of transformers 4."""
        self.is_window_fixed = False
        values = self.layer_values([self.window])
        rope = dict(values.pop("rope_parameters"))
        values |= {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "rope_theta": rope.pop("rope_theta"),
            "partial_rotary_factor": rope.pop("partial_rotary_factor", None),
            "rope_scaling": None if rope["rope_type"] == "default" else rope,
            "draft_vocab_size": len(self.tokens),
            **(
                {"target_hidden_size": self.target_width} if self.width != self.target_width else {}
            ),
            **dict.fromkeys(self.flags, True),
        }
        values = {key: value for key, value in (values | changes).items() if value is not None}
        tensors = {name.replace("layers.0", "midlayer"): t for name, t in self.weights().items()}
        return write(folder, values, tensors, file_name)

    def save_gguf(self, path, kind="F32", **metadata):
        def pair_halves(name, weight):
            is_turned = "q_proj" in name or "k_proj" in name
            return (
                weight.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
                if is_turned
                else weight
            )

        values = {"target_hidden_size": self.target_width} | dict.fromkeys(self.flags, True)
        return self.write_gguf(path, "eagle3", values | metadata, kind, pair_halves)

    def forward(self, tokens, path):
        states = self._states(torch.tensor([tokens[:-1]]))
        for size in range(len(path) + 1):
            after, logits = self._run(torch.tensor([[*tokens[1:], *path[:size]]]), states, size)
            states = torch.cat([states, after[:, -1:]], 1)
        return logits[0, -1]

    def guesses(self, texts, depth=3):
        """For training. A later step sees that step's keys of all earlier rows, which is close."""
        states = self._states(texts)
        for step in range(1, depth + 1):
            tokens = texts[:, step:-1]
            states, logits = self._run(tokens, states[:, : tokens.shape[1]])
            yield logits, texts[:, step + 1 :]

    def _states(self, texts):
        pairs = zip(self.fc_norm, self.tapped(texts, self.taps == [-1]), strict=True)
        return self.fc(self.input_norm(torch.cat([f(states) for f, states in pairs], -1)))

    def _run(self, tokens, states, num_nodes=0):
        layer = self.layers[0]
        normed = layer.hidden_norm(states)
        joined = torch.cat([layer.input_layernorm(self.embed(tokens)), normed], -1)
        places = torch.arange(tokens.shape[1])
        visible = places <= places[:, None]
        if self.window:
            ends = places.clamp_max(places[-1] - num_nodes) if self.is_window_fixed else places
            visible &= places > ends[:, None] - self.window
        residual = normed if "norm_before_residual" in self.flags else states
        x = layer(residual, joined, places, visible, self.rope)
        logits = self.spread(self.output(self.norm(x)))
        return self.norm(x) if "norm_output" in self.flags else x, logits
