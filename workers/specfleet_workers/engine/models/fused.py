"""A Llama-shaped model in few operations. The native decoder runs the same weights in C."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from specfleet_common.model.families import head_dim
from specfleet_workers.engine.batch import Attend, Tensors
from specfleet_workers.engine.weights.packing import Packer


class FusedLayer:
    """One layer's weights, with q, k and v joined in one matrix, and gate and up in another."""

    def __init__(self, path: str, packer: Packer) -> None:
        self.attention_norm = packer.place(f"{path}.input_layernorm.weight")
        self.mlp_norm = packer.place(f"{path}.post_attention_layernorm.weight")
        self.query_norm, self.key_norm = (
            packer.place(name) if name in packer.source.tensors else None
            for name in (f"{path}.self_attn.q_norm.weight", f"{path}.self_attn.k_norm.weight")
        )
        qkv = [f"{path}.self_attn.{name}_proj" for name in "qkv"]
        gate_up = [f"{path}.mlp.gate_proj", f"{path}.mlp.up_proj"]
        self.qkv, self.output, self.gate_up, self.down = packer.pack(
            [qkv, [f"{path}.self_attn.o_proj"], gate_up, [f"{path}.mlp.down_proj"]]
        )


class FusedModel:
    """A `Model` that calls no modules in its layers.

    A pass of few rows is bound by Python, or by a GPU's launches, as much as by its weights.
    """

    def __init__(self, packer: Packer) -> None:
        config = packer.source.skeleton.config
        self.head_dim = head_dim(config)
        # By the weights, of which this may be one rank's part.
        self.num_heads, self.num_kv_heads = (
            len(packer.source.tensors[f"model.layers.0.self_attn.{name}.weight"]) // self.head_dim
            for name in ("q_proj", "k_proj")
        )
        (self.head,) = packer.pack([["lm_head"]])
        self.embed = packer.embedding("model.embed_tokens")
        self.rotary = packer.source.skeleton.model.rotary_emb.to(packer.device)
        self.layers = [
            FusedLayer(f"model.layers.{index}", packer) for index in range(config.num_hidden_layers)
        ]
        self.norm = packer.place("model.norm.weight")
        self.eps: float = config.rms_norm_eps

    def __call__(self, tensors: Tensors, attend: Attend) -> Tensor:
        heads, dim = self.num_heads, self.head_dim
        x = self.embed(tensors.tokens)  # [rows, width]
        rows, width = x.shape
        cos, sin = self.rotary(x, tensors.positions[None])  # [1, rows, dim]
        # With the sign in `sin`, rotating a vector's halves is one roll.
        sin[..., : dim // 2] *= -1
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(rms_norm(x, (width,), layer.attention_norm, self.eps))
            qk, v = qkv.view(rows, -1, dim).transpose(0, 1).split(heads + self.num_kv_heads)
            if layer.query_norm is not None:
                q, k = qk[:heads], qk[heads:]
                q.copy_(rms_norm(q, (dim,), layer.query_norm, self.eps))
                k.copy_(rms_norm(k, (dim,), layer.key_norm, self.eps))
            qk = torch.addcmul(qk * cos, qk.roll(dim // 2, -1), sin)
            attended = attend(index, qk[:heads], qk[heads:], v, dim**-0.5, None)
            x += layer.output(attended.reshape(rows, -1))
            gate, up = layer.gate_up(rms_norm(x, (width,), layer.mlp_norm, self.eps)).chunk(2, -1)
            x += layer.down(silu(gate).mul_(up))
        return self.head(rms_norm(x[tensors.logit_rows], (width,), self.norm, self.eps))
