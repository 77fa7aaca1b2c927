"""Samples a pass's logits for all of its requests, in few operations and one transfer."""

import traceback
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from specfleet_common.errors import FatalError, first_line
from specfleet_common.protocol.messages import Reply
from specfleet_workers.engine.transfer import Deferred, download
from specfleet_workers.role import Role
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.scheduler.table import HeldRequest

# Logits in one group. A GPU pays by the operation, within its memory; a CPU, for leaving its cache.
_MAX_LOGITS, _MAX_CPU_LOGITS = 2**24, 2**18

Outputs = dict[HeldRequest, Tensor]


def sample(
    role: Role, outputs: Outputs, device: torch.device
) -> dict[HeldRequest, Callable[[], Reply | None]]:
    """Samples all rows. Gives each request a function that ends its step, or raises its error."""
    queued: dict[HeldRequest, Deferred[Reply | None]] = {}
    max_logits = _MAX_CPU_LOGITS if device.type == "cpu" else _MAX_LOGITS
    for group in _groups(outputs, max_logits, role.sampler):
        queued |= _queue(role, group)
    try:
        finishes = download([queued[request] for request in outputs], device)
    except RuntimeError as error:
        raise FatalError(f"the device failed: {first_line(error)}") from error
    return dict(zip(outputs, finishes, strict=True))


def _groups(outputs: Outputs, max_logits: int, sampler: DeviceSampler | None) -> Iterator[Outputs]:
    """Groups the requests that sample alike, with at most `max_logits` logits in a group.

    To the device's sampler all are alike, and it takes as many as its buffers hold.
    """
    if sampler:
        max_logits = sampler.max_rows * sampler.vocab_size
    filling: dict[Hashable, tuple[Outputs, int]] = {}
    for request, logits in outputs.items():
        kind = request.context.sampling_group
        key = (sampler or kind) if kind else request
        group, size = filling.get(key, ({}, 0))
        if group and size + logits.numel() > max_logits:
            yield group
            group, size = {}, 0
        group[request] = logits
        filling[key] = group, size + logits.numel()
    yield from (group for group, _ in filling.values())


def _queue(role: Role, group: Outputs) -> dict[HeldRequest, Deferred[Reply | None]]:
    """Queues one group's sampling on the device."""
    tasks = [request.task for request in group if request.task]
    try:
        return dict(zip(group, role.advance(tasks, list(group.values())), strict=True))
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold tensors, and memory may be short
        if len(group) == 1:
            return dict.fromkeys(group, _raising(error))
    # One by one, so that only the one at fault fails, and each needs less memory.
    return {request: _queue(role, {request: logits})[request] for request, logits in group.items()}


def _raising(error: Exception) -> Deferred[Reply | None]:
    def finish() -> None:
        raise error

    return Deferred((), finish)
