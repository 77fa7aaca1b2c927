"""What a Llama-shaped layer does between its matrices, which a backend may do its own way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from specfleet_workers.engine.batch import Tensors

HeadNorms = tuple[Tensor, Tensor] | None  # the weights for queries and for keys

# Takes a layer's index, its projections [rows, heads + 2 * kv heads, dim] and its norms. Gives the
# queries, keys and values for an `Attend`, with RoPE on the first two.
Rotate = Callable[[int, Tensor, HeadNorms], tuple[Tensor, Tensor, Tensor]]


class Steps(Protocol):
    """The three steps. None of them writes to its arguments."""

    def add_and_norm(self, x: Tensor, more: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the sum, as it is and normed. All rows are [rows, width]."""

    def rotation(self, tensors: Tensors, like: Tensor) -> Rotate:
        """Prepares RoPE for one pass, whose activations are `like` these."""

    def activate(self, gate_up: Tensor) -> Tensor:
        """Gives the SiLU of each row's first half, times its second."""


@dataclass(frozen=True)
class PortableSteps:
    """`Steps` in torch's operations. The heads are those of this rank."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    eps: float
    rotary: Any  # transformers' module

    def add_and_norm(self, x: Tensor, more: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x if more is None else x + more
        return total, rms_norm(total, weight.shape, weight, self.eps)

    def rotation(self, tensors: Tensors, like: Tensor) -> Rotate:
        heads, dim = self.num_heads, self.head_dim
        cos, sin = self.rotary(like, tensors.positions[None])  # [1, rows, dim]
        # With the sign in `sin`, rotating a vector's halves is one roll.
        sin[..., : dim // 2] *= -1

        def rotate(_layer: int, qkv: Tensor, norms: HeadNorms) -> tuple[Tensor, Tensor, Tensor]:
            qk, v = qkv.transpose(0, 1).split(heads + self.num_kv_heads)
            if norms:
                pairs = zip((qk[:heads], qk[heads:]), norms, strict=True)
                qk = torch.cat([rms_norm(part, (dim,), norm, self.eps) for part, norm in pairs])
            qk = torch.addcmul(qk * cos, qk.roll(dim // 2, -1), sin)
            return qk[:heads], qk[heads:], v

        return rotate

    def activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return silu(gate).mul_(up)
