"""A head's attention, over keys that are copied out of the cache once for each tree."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def attend(q: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor | None) -> Tensor:
    """Takes [heads, rows, dim], twice [kv heads, keys, dim] and [rows, keys]. As an `Attend`."""
    num_heads, _, dim = q.shape
    # Heads that share their keys become more rows of one head, so the keys are read once.
    query = q.reshape(1, len(keys), -1, dim)
    mask = None if visible is None else visible.repeat(num_heads // len(keys), 1)
    output = scaled_dot_product_attention(query, keys[None], values[None], mask, scale=scale)
    return output.reshape(num_heads, -1, dim).transpose(0, 1)


def keys_and_values(module: Any, x: Tensor, cos_sin: tuple[Tensor, Tensor]) -> Tensor:
    """Gives what transformers' attention module would store of these rows, side by side."""
    keys = module.k_proj(x).view(len(x), -1, module.head_dim)
    if norm := getattr(module, "k_norm", None):
        keys = norm(keys)
    cos, sin = (part[0, :, None] for part in cos_sin)
    first, second, rest = keys.tensor_split([cos.shape[-1] // 2, cos.shape[-1]], -1)
    turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([torch.cat([turned, rest], -1).flatten(1), module.v_proj(x)], 1)


def by_head(stored: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Views rows of `keys_and_values` as keys and values, each [kv heads, rows, dim]."""
    keys, values = stored.unflatten(1, (2, -1, dim)).permute(1, 2, 0, 3)
    return keys, values
