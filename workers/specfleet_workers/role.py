"""What the scheduler needs from a draft or target role."""

from typing import Any, ClassVar, Protocol

from torch import Tensor

from specfleet_common.drafting.shape import Shape
from specfleet_common.protocol.messages import Header, Job, Reply
from specfleet_workers.context import Context
from specfleet_workers.engine.transfer import Deferred
from specfleet_workers.sampling.device.sampler import DeviceSampler


class Task:
    """One job in progress. It asks for rows by adding nodes to its sequence's tree.

    Unless a role's task says otherwise, it needs a pass, waits for KV and ends with its reply.
    """

    levels: Shape = ()  # that the device ran for it behind its last pass

    def start(self) -> Reply | None:
        """Gives the reply, if it needs no pass."""

    def recall(self) -> Reply | None:
        """Takes what others have computed since, before each pass. May give the reply."""

    def without_room(self) -> Reply | None:
        """Gives the reply for when there is no KV for it, or None to wait for some."""

    def draft_ahead(self) -> bool:
        """Asks for more rows after its reply, and returns whether it did."""
        return False


class Role(Protocol):
    """What a worker does with its jobs: draft or verify."""

    # Whether a job waits: for KV, and with a prefill, for the next pass of running requests.
    # If not, its task replies when it has no room.
    jobs_wait: ClassVar[bool]
    # With one, all tasks are of one sampling group, but for those under `rejection`.
    sampler: DeviceSampler | None

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        """Commits the job's tokens to `context`. Raises ValueError for a job it cannot do."""

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Deferred[Reply | None]]:
        """Samples the rows of tasks of one sampling group, without waiting for the device.

        Only the finishing changes a task. Each then replies, or has asked for more rows.
        """


def reply_to(job: Job, worker: str) -> dict[str, Any]:
    """Gives the fields that every reply to `job` has."""
    return {name: getattr(job, name) for name in Header.model_fields} | {"worker": worker}
