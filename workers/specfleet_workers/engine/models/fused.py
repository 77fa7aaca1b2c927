"""A Llama-shaped model in few operations."""

from copy import copy
from typing import Self

from torch import Tensor

from specfleet_common.model.families import head_dim
from specfleet_workers.engine.batch import Attend, Taps, Tensors
from specfleet_workers.engine.models.steps import HeadNorms, PortableSteps, Steps
from specfleet_workers.engine.weights.packing import Packer


class FusedLayer:
    """One layer's weights, with q, k and v joined in one matrix, and gate and up in another."""

    def __init__(self, path: str, packer: Packer) -> None:
        self.attention_norm = packer.place(f"{path}.input_layernorm.weight")
        self.mlp_norm = packer.place(f"{path}.post_attention_layernorm.weight")
        self.head_norms: HeadNorms = None
        query_norm, key_norm = (f"{path}.self_attn.{name}_norm.weight" for name in "qk")
        if query_norm in packer.source.tensors:
            self.head_norms = packer.place(query_norm), packer.place(key_norm)
        qkv = [f"{path}.self_attn.{name}_proj" for name in "qkv"]
        gate_up = [f"{path}.mlp.gate_proj", f"{path}.mlp.up_proj"]
        self.qkv, self.output, self.gate_up, self.down = packer.pack(
            [qkv, [f"{path}.self_attn.o_proj"], gate_up, [f"{path}.mlp.down_proj"]]
        )


class FusedModel:
    """A `Model` that calls no modules in its layers.

    A pass of few rows is bound by Python, or by a GPU's launches, as much as by its weights.
    """

    def __init__(self, packer: Packer, taps: Taps) -> None:
        config = packer.source.skeleton.config
        self.taps = taps.layers
        self.norms_last_tap = taps.norms_last
        self.head_dim = head_dim(config)
        # By the weights, of which this may be one rank's part.
        num_heads, num_kv_heads = (
            len(packer.source.tensors[f"model.layers.0.self_attn.{name}.weight"]) // self.head_dim
            for name in ("q_proj", "k_proj")
        )
        (self.head,) = packer.pack([["lm_head"]])
        self.embed = packer.embedding("model.embed_tokens")
        self.layers = [
            FusedLayer(f"model.layers.{index}", packer) for index in range(config.num_hidden_layers)
        ]
        self.norm = packer.place("model.norm.weight")
        rotary = packer.source.skeleton.model.rotary_emb.to(packer.device)
        self.portable_steps = PortableSteps(
            num_heads, num_kv_heads, self.head_dim, config.rms_norm_eps, rotary
        )
        self.steps: Steps = self.portable_steps

    def with_steps(self, steps: Steps) -> Self:
        """Gives a model on the same weights."""
        model = copy(self)
        model.steps = steps
        return model

    def __call__(self, tensors: Tensors, attend: Attend) -> Tensor:
        steps, dim = self.steps, self.head_dim
        x = self.embed(tensors.tokens)  # [rows, width]
        rotate = steps.rotation(tensors, x)
        more = None  # the last matrix's output, which the next norm adds to `x`
        tapped = {}
        for index, layer in enumerate(self.layers):
            x, normed = steps.add_and_norm(x, more, layer.attention_norm)
            if index in self.taps:
                tapped[index] = x
            qkv = rotate(index, layer.qkv(normed).view(len(x), -1, dim), layer.head_norms)
            attended = attend(index, *qkv, dim**-0.5, None, None).reshape(len(x), -1)
            x, normed = steps.add_and_norm(x, layer.output(attended), layer.mlp_norm)
            more = layer.down(steps.activate(layer.gate_up(normed)))
        x, normed = steps.add_and_norm(x, more, self.norm)
        tapped[len(self.layers)] = normed if self.norms_last_tap else x
        tensors.tapped[:] = [tapped[index] for index in self.taps]
        return self.head(normed[tensors.logit_rows])
