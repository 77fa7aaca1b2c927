"""Samples a pass's logits for all of its requests, in few operations and one transfer."""

import traceback
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from specfleet_common.errors import FatalError, first_line
from specfleet_common.protocol.messages import Reply
from specfleet_workers.engine.transfer import Deferred, download
from specfleet_workers.role import Role
from specfleet_workers.scheduler.session import Session

# Logits in one group. A GPU pays by the operation, within its memory; a CPU, for leaving its cache.
_MAX_LOGITS, _MAX_CPU_LOGITS = 2**24, 2**18

Outputs = dict[Session, Tensor]


def sample(
    role: Role, outputs: Outputs, device: torch.device
) -> dict[Session, Callable[[], Reply | None]]:
    """For each request, what finishes its step on the host, or raises what went wrong with it."""
    queued: dict[Session, Deferred[Reply | None]] = {}
    for group in _groups(outputs, _MAX_CPU_LOGITS if device.type == "cpu" else _MAX_LOGITS):
        queued |= _queue(role, group)
    try:
        finishes = download([queued[session] for session in outputs], device)
    except RuntimeError as error:
        raise FatalError(f"the device failed: {first_line(error)}") from error
    return dict(zip(outputs, finishes, strict=True))


def _groups(outputs: Outputs, max_logits: int) -> Iterator[Outputs]:
    filling: dict[Hashable, tuple[Outputs, int]] = {}
    for session, logits in outputs.items():
        key = session.context.sampling_group or session
        group, size = filling.get(key, ({}, 0))
        if group and size + logits.numel() > max_logits:
            yield group
            group, size = {}, 0
        group[session] = logits
        filling[key] = group, size + logits.numel()
    yield from (group for group, _ in filling.values())


def _queue(role: Role, group: Outputs) -> dict[Session, Deferred[Reply | None]]:
    tasks = [session.task for session in group if session.task]
    try:
        return dict(zip(group, role.advance(tasks, list(group.values())), strict=True))
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold tensors, and memory may be short
        if len(group) == 1:
            return dict.fromkeys(group, _raising(error))
    # Alone, so that only the one at fault fails, and each needs less memory.
    return {own: _queue(role, {own: logits})[own] for own, logits in group.items()}


def _raising(error: Exception) -> Deferred[Reply | None]:
    def finish() -> None:
        raise error

    return Deferred((), finish)
