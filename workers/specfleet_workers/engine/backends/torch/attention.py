"""The portable attention over the KV cache: a call for each sequence, with a tree mask."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from specfleet_common.drafting.tree import ancestry
from specfleet_workers.engine.batch import Batch, Model, Segment
from specfleet_workers.engine.transfer import upload


def run_portably(model: Model, batch: Batch) -> Tensor:
    """Runs a batch on the portable attention. With its model given, this is a `Decoder`."""
    return model(batch.tensors, partial(attend, batch))


def attend(
    batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """Attends for one layer. With its batch given, this is an `Attend`."""
    pools = batch.cache.write(layer, batch.tensors.slots, k, v)
    num_heads, _, dim = q.shape
    window = batch.cache.shape.layers[layer].window
    outputs = []
    for segment in batch.segments:
        if window not in segment.masks:
            segment.masks[window] = _mask(segment, window, num_heads // k.shape[0], q)
        mask = segment.masks[window]
        # Heads that share their keys become more rows of one head, so the keys are read once.
        query = q[:, segment.rows].reshape(1, k.shape[0], -1, dim)
        keys, values = _read(pools[0], segment.runs), _read(pools[1], segment.runs)
        if softcap is None:
            output = scaled_dot_product_attention(query, keys, values, attn_mask=mask, scale=scale)
        else:
            scores = torch.tanh(query.float() @ keys.float().mT * (scale / softcap)) * softcap
            scores = scores if mask is None else scores + mask
            output = scores.softmax(-1).to(values.dtype) @ values
        outputs.append(output.reshape(num_heads, -1, dim).transpose(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _read(pool: Tensor, runs: list[slice]) -> Tensor:
    """Gives a sequence's slots: a view if they are one run, and else a copy."""
    parts = [pool[None, :, run] for run in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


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
