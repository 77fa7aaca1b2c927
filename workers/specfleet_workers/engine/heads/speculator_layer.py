"""The layer of EAGLE-3 and DFlash: Llama's or Qwen3's, cut where those two differ from it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specfleet_common.model.heads.speculator import SpeculatorConfig
from specfleet_workers.engine.weights.packing import Packer

Norm = Callable[[Tensor], Tensor]


def pack_norm(path: str, packer: Packer, config: SpeculatorConfig) -> Norm:
    """Gives an RMS norm, or for one that the head lacks, a function that changes nothing."""
    if f"{path}.weight" not in packer.source.tensors:
        return lambda x: x
    weight = packer.place(f"{path}.weight")
    return lambda x: rms_norm(x, weight.shape, weight, config.rms_norm_eps)


class Rotary:
    """RoPE, over all of a head or its first part. Of one with two ranges, only the first."""

    def __init__(self, config: SpeculatorConfig, packer: Packer) -> None:
        rope = config.rope
        size = int(config.head_dim * rope.pop("partial_rotary_factor")) // 2 * 2
        values: dict[str, Any] = {
            "head_dim": size,
            "max_position_embeddings": config.max_position_embeddings,
            "rope_parameters": rope,
        }
        stock = LlamaRotaryEmbedding(LlamaConfig(**values))
        self._frequencies = stock.inv_freq.repeat(2).to(packer.device)
        self._factor = stock.attention_scaling
        self._dtype = packer.dtype

    def at(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """Gives what turns [rows, heads, dim] to these positions."""
        size = len(self._frequencies)
        angles = positions[:, None, None] * self._frequencies
        cos = (angles.cos() * self._factor).to(self._dtype)
        sin = (angles.sin() * self._factor).to(self._dtype)
        sin[..., : size // 2] *= -1  # so that swapping the halves is one roll

        def turn(x: Tensor) -> Tensor:
            first = x[..., :size]
            turned = torch.addcmul(first * cos, first.roll(size // 2, -1), sin)
            return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)

        return turn


class SpeculatorLayer:
    """One layer's weights, with k and v joined in one matrix, and gate and up in another."""

    def __init__(self, index: int, packer: Packer, config: SpeculatorConfig) -> None:
        path = f"layers.{index}"
        self._head_dim = config.head_dim
        self.input_norm = pack_norm(f"{path}.input_layernorm", packer, config)
        self._query_norm = pack_norm(f"{path}.self_attn.q_norm", packer, config)
        self._key_norm = pack_norm(f"{path}.self_attn.k_norm", packer, config)
        self._mlp_norm = pack_norm(f"{path}.post_attention_layernorm", packer, config)
        attention = [[f"{path}.self_attn.{n}_proj" for n in names] for names in ("q", "kv", "o")]
        mlp = [[f"{path}.mlp.gate_proj", f"{path}.mlp.up_proj"], [f"{path}.mlp.down_proj"]]
        self._q, self._kv, self._output, self._gate_up, self._down = packer.pack(attention + mlp)

    def queries(self, x: Tensor, turn: Callable[[Tensor], Tensor]) -> Tensor:
        """Gives [heads, rows, dim]."""
        return turn(self._query_norm(self._by_head(self._q(x)))).transpose(0, 1)

    def keys(self, x: Tensor, turn: Callable[[Tensor], Tensor]) -> Tensor:
        """Gives each row's keys and then its values, as `by_head` takes them."""
        keys, values = self._by_head(self._kv(x)).chunk(2, 1)
        return torch.cat([turn(self._key_norm(keys)), values], 1).flatten(1)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        """Runs the rest of the layer, from attention's [rows, heads, dim] on."""
        x = residual + self._output(attended.flatten(1))
        gate, up = self._gate_up(self._mlp_norm(x)).chunk(2, -1)
        return x + self._down(silu(gate) * up)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), -1, self._head_dim)
