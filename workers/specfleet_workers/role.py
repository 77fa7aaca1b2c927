"""What the scheduler needs from a draft or target role."""

from typing import Any, ClassVar, Protocol

from torch import Tensor

from specfleet_common.protocol.messages import Job, Reply
from specfleet_workers.context import Context
from specfleet_workers.engine.transfer import Deferred


class Task(Protocol):
    """One job in progress. It asks for rows by adding nodes to its sequence's tree."""

    def start(self) -> Reply | None:
        """Replies if it needs no pass."""

    def without_room(self) -> Reply | None:
        """The reply to give when there is no KV for it, or None to wait for some."""

    def look_ahead(self) -> bool:
        """After its reply: whether it has asked for more rows, which nobody waits for."""


class Role(Protocol):
    # Whether a request that was just answered is back so soon that a prompt should wait for it.
    requests_return_soon: ClassVar[bool]

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        """Commits the job's tokens to `context`. Raises ValueError for a job it cannot do."""

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Deferred[Reply | None]]:
        """Samples the rows of tasks of one sampling group, without waiting for the device.

        Only the finishing changes a task. Each then replies, or has asked for more rows.
        """


def reply_to(job: Job, worker: str) -> dict[str, Any]:
    """The fields that every reply to `job` has."""
    return {
        "request": job.request,
        "owner": job.owner,
        "round": job.round,
        "traceparent": job.traceparent,
        "worker": worker,
    }
