"""The portable attention over the KV cache: a call for each sequence, with a tree mask."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from specfleet_common.drafting.tree import ancestry
from specfleet_workers.engine.batch import Batch, Segment, Tensors
from specfleet_workers.engine.transfer import upload

ATTENTION = "specfleet"

# As `attend` below, with its batch given.
Attend = Callable[[int, Tensor, Tensor, Tensor, float, float | None], Tensor]


class TorchDecoder(ABC):
    """A pass in torch's operations, which reads nothing of its batch but through its arguments."""

    def __call__(self, batch: Batch) -> Tensor:
        return self.forward(batch.tensors, partial(attend, batch))

    @abstractmethod
    def forward(self, tensors: Tensors, attend: Attend) -> Tensor:
        """[logit rows, vocabulary]"""


def attend(
    batch: Batch,
    layer: int,
    query: Tensor,  # [heads, rows, dim]
    key: Tensor,  # [kv heads, rows, dim]
    value: Tensor,
    scale: float,
    softcap: float | None,
) -> Tensor:  # [rows, heads, dim]
    keys, values = batch.cache.write(layer, batch.tensors.slots, key, value)
    num_heads, _, dim = query.shape
    num_kv_heads, window = key.shape[0], batch.windows[layer]
    outputs = []
    for segment in batch.segments:
        if window not in segment.masks:
            segment.masks[window] = _mask(segment, window, num_heads // num_kv_heads, query)
        mask = segment.masks[window]
        # Heads that share their keys become more rows of one head, so the keys are read once.
        q = query[:, segment.rows].reshape(1, num_kv_heads, -1, dim)
        k, v = _read(keys, segment.runs), _read(values, segment.runs)
        if softcap is None:
            output = scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
        else:
            scores = torch.tanh(q.float() @ k.float().mT * (scale / softcap)) * softcap
            scores = scores if mask is None else scores + mask
            output = scores.softmax(-1).to(v.dtype) @ v
        outputs.append(output.reshape(num_heads, -1, dim).transpose(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _read(pool: Tensor, runs: list[slice]) -> Tensor:
    """A view, unless the sequence shares a prefix or has outgrown its first run."""
    if len(runs) == 1:
        return pool[None, :, runs[0]]
    return torch.cat([pool[None, :, run] for run in runs], dim=2)


def _mask(segment: Segment, window: int | None, group: int, like: Tensor) -> Tensor | None:
    rows, keys, end = segment.num_rows, segment.num_keys, segment.num_tokens
    visible = torch.ones(rows, keys, dtype=torch.bool).tril_(keys - rows)
    positions = torch.arange(keys)
    if keys > end:
        above = torch.tensor(ancestry(segment.parents))
        positions[end:] = end - 1 + above.sum(1)
        visible[-(keys - end) :, end:] = above[-rows:]
    if window is not None:
        # By position, not by slot: a node lies further along in the cache than in the text.
        visible = visible & (positions[-len(visible) :, None] - positions < window)
    if visible.all():
        return None
    mask = torch.zeros(visible.shape, dtype=like.dtype).masked_fill_(~visible, -torch.inf)
    return upload(mask, like.device).repeat(group, 1)


def _for_transformers(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query[0], key[0], value[0], scaling, softcap)[None], None


AttentionInterface.register(ATTENTION, _for_transformers)
