"""A Llama-shaped decoder in few operations, for wherever the native one cannot run.

A pass of few rows is bound by Python, or by a GPU's launches, as much as by its weights. This one
joins q, k and v into one matrix and gate and up into another, and calls no modules in its layers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from specfleet_workers.engine.backends.torch.attention import Attend, TorchDecoder
from specfleet_workers.engine.batch import Tensors
from specfleet_workers.engine.weights.packing import Packer


def can_fuse(config: Any) -> bool:
    families = ("llama", "mistral", "qwen2", "qwen3")
    return config.model_type in families and config.hidden_act == "silu"


class _Layer:
    def __init__(self, layer: Any, packer: Packer) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm = packer.place(layer.input_layernorm.weight)
        self.mlp_norm = packer.place(layer.post_attention_layernorm.weight)
        self.query_norm, self.key_norm = (
            packer.place(getattr(attention, name).weight) if hasattr(attention, name) else None
            for name in ("q_norm", "k_norm")
        )
        self.qkv, self.output, self.gate_up, self.down = packer.pack(
            [
                [attention.q_proj, attention.k_proj, attention.v_proj],
                [attention.o_proj],
                [mlp.gate_proj, mlp.up_proj],
                [mlp.down_proj],
            ]
        )


class FusedWeights:
    def __init__(self, model: Any, packer: Packer) -> None:
        config, body = model.config, model.model
        first = body.layers[0].self_attn
        self.head_dim: int = first.head_dim
        # By the weights, of which this may be one rank's part.
        self.num_heads = len(first.q_proj.weight) // self.head_dim
        self.num_kv_heads = len(first.k_proj.weight) // self.head_dim
        (self.head,) = packer.pack([[model.lm_head]])
        self.embed = packer.embedding(body.embed_tokens)
        self.rotary = body.rotary_emb.to(packer.device)
        self.layers = [_Layer(layer, packer) for layer in body.layers]
        self.norm = packer.place(body.norm.weight)
        self.eps: float = config.rms_norm_eps


class FusedDecoder(FusedWeights, TorchDecoder):
    def forward(self, tensors: Tensors, attend: Attend) -> Tensor:
        heads, dim, eps = self.num_heads, self.head_dim, self.eps
        x = self.embed(tensors.tokens)  # [rows, width]
        rows, width = x.shape
        cos, sin = self.rotary(x, tensors.positions[None])  # [1, rows, dim]
        # With the sign in `sin`, rotating a vector's halves is one roll.
        sin[..., : dim // 2] *= -1
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(rms_norm(x, (width,), layer.attention_norm, eps))
            qk, v = qkv.view(rows, -1, dim).transpose(0, 1).split(heads + self.num_kv_heads)
            if layer.query_norm is not None:
                q, k = qk[:heads], qk[heads:]
                q.copy_(rms_norm(q, (dim,), layer.query_norm, eps))
                k.copy_(rms_norm(k, (dim,), layer.key_norm, eps))
            qk = torch.addcmul(qk * cos, qk.roll(dim // 2, -1), sin)
            attended = attend(index, qk[:heads], qk[heads:], v, dim**-0.5, None)
            x += layer.output(attended.reshape(rows, -1))
            gate, up = layer.gate_up(rms_norm(x, (width,), layer.mlp_norm, eps)).chunk(2, -1)
            x += layer.down(silu(gate).mul_(up))
        return self.head(rms_norm(x[tensors.logit_rows], (width,), self.norm, eps))
