"""The portable attention over the KV cache: a call for each sequence, with a tree mask."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from specfleet_common.drafting.tree import ancestry
from specfleet_common.model.layer_states import PagedState
from specfleet_workers.engine.batch import Batch, Model, Segment
from specfleet_workers.engine.transfer import upload


@dataclass(frozen=True)
class PortableDecoder:
    """A `Decoder` that runs a model on the portable attention."""

    model: Model

    def __call__(self, batch: Batch) -> Tensor:
        logits = self.model(batch.tensors, partial(attend, batch))
        batch.keep_hidden(batch.tensors.tapped)
        return logits


def attend(
    batch: Batch,
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attends for one layer. With its batch given, this is an `Attend`."""
    pools = batch.cache.write(layer, batch.tensors.slots, k, v)
    num_heads, _, dim = q.shape
    state = batch.cache.shape.paged[layer]
    outputs = []
    for segment in batch.segments:
        if state not in segment.masks:
            segment.masks[state] = _mask(segment, state, num_heads // k.shape[0], q)
        mask = segment.masks[state]
        # Heads that share their keys become more rows of one head, so the keys are read once.
        query = q[:, segment.rows].reshape(1, k.shape[0], -1, dim)
        keys, values = (_read(pool, segment.runs).to(q.dtype) for pool in pools)
        if softcap is None and sinks is None:
            output = scaled_dot_product_attention(query, keys, values, attn_mask=mask, scale=scale)
        else:
            scores = query.float() @ keys.float().mT * scale
            output = _chances(scores, mask, softcap, sinks).to(values.dtype) @ values
        outputs.append(output.reshape(num_heads, -1, dim).transpose(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _chances(
    scores: Tensor, mask: Tensor | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores + mask
    if sinks is None:
        return scores.softmax(-1)
    by_head = scores.view(len(sinks), -1, scores.shape[-1])
    totals = by_head.logsumexp(-1, keepdim=True).logaddexp(sinks.float()[:, None, None])
    return (by_head - totals).exp().view_as(scores)


def _read(pool: Tensor, runs: list[slice]) -> Tensor:
    """Gives a sequence's slots: a view if they are one run, and else a copy."""
    parts = [pool[None, :, run] for run in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _mask(segment: Segment, state: PagedState, group: int, like: Tensor) -> Tensor | None:
    rows, keys, end = segment.num_rows, segment.num_keys, segment.num_tokens
    visible = torch.ones(rows, keys, dtype=torch.bool).tril_(keys - rows)
    positions = torch.arange(keys)
    if keys > end:
        above = torch.tensor(ancestry(segment.parents))
        positions[end:] = end - 1 + above.sum(1)
        visible[-(keys - end) :, end:] = above[-rows:]
    if state.window is not None:
        # By position, not by slot: a node lies further along in the cache than in the text.
        ends = positions[-len(visible) :, None]
        reach = ends % state.window if state.is_chunked else state.window - 1
        visible = visible & (ends - positions <= reach)
    if visible.all():
        return None
    mask = torch.zeros(visible.shape, dtype=like.dtype).masked_fill_(~visible, -torch.inf)
    return upload(mask, like.device).repeat(group, 1)
