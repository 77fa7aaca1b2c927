"""A Llama-shaped decoder in few operations, for drafters.

A small model's step is bound by Python rather than by its weights. This one joins q, k and v
into one matrix and gate and up into another, and calls no modules in its layers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from workers.engine.attention import attend
from workers.engine.batch import Batch
from workers.engine.packing import Packer


def can_fuse(config: Any) -> bool:
    return config.model_type in ("llama", "mistral", "qwen2") and config.hidden_act == "silu"


class _Layer:
    def __init__(self, layer: Any, packer: Packer) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm = packer.place(layer.input_layernorm.weight)
        self.mlp_norm = packer.place(layer.post_attention_layernorm.weight)
        self.qkv, self.output, self.gate_up, self.down = packer.pack(
            [
                [attention.q_proj, attention.k_proj, attention.v_proj],
                [attention.o_proj],
                [mlp.gate_proj, mlp.up_proj],
                [mlp.down_proj],
            ]
        )


class FusedDecoder:
    def __init__(self, model: Any, packer: Packer) -> None:
        config, body = model.config, model.model
        (self._head,) = packer.pack([[model.lm_head]])
        self._embed = packer.embedding(body.embed_tokens)
        self._rotary = body.rotary_emb.to(packer.device)
        self._layers = [_Layer(layer, packer) for layer in body.layers]
        self._norm = packer.place(body.norm.weight)
        self._num_heads: int = config.num_attention_heads
        self._num_kv_heads: int = config.num_key_value_heads
        self._head_dim: int = body.layers[0].self_attn.head_dim
        self._eps: float = config.rms_norm_eps

    def __call__(self, batch: Batch) -> Tensor:  # [logit rows, vocabulary]
        heads, dim, eps = self._num_heads, self._head_dim, self._eps
        x = self._embed(batch.tokens)  # [rows, width]
        rows, width = x.shape
        cos, sin = self._rotary(x, batch.positions[None])  # [1, rows, dim]
        # With the sign in `sin`, rotating a vector's halves is one roll.
        sin[..., : dim // 2] *= -1
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(rms_norm(x, (width,), layer.attention_norm, eps))
            qk, v = qkv.view(rows, -1, dim).transpose(0, 1).split(heads + self._num_kv_heads)
            qk = torch.addcmul(qk * cos, qk.roll(dim // 2, -1), sin)
            attended = attend(batch, index, qk[:heads], qk[heads:], v, dim**-0.5)
            x += layer.output(attended.reshape(rows, -1))
            gate, up = layer.gate_up(rms_norm(x, (width,), layer.mlp_norm, eps)).chunk(2, -1)
            x += layer.down(silu(gate).mul_(up))
        return self._head(rms_norm(x[batch.logit_rows], (width,), self._norm, eps))
