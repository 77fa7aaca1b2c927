"""A request's place in a worker's queue, and how requests share the KV cache."""

from dataclasses import dataclass

from specfleet_common.protocol.messages import Job, Reply
from specfleet_workers.context import Context
from specfleet_workers.engine.cache.pages import Pages, pages_for
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.role import Task


@dataclass(eq=False)
class Session:
    context: Context
    touched_at: float  # when its latest job came or was answered
    latest: Job
    is_waiting: bool = True  # for the answer to `latest`
    has_begun: bool = False  # `task` is that of `latest`
    task: Task | None = None
    reply: Reply | None = None  # the last that was given
    busy_s: float = 0.0  # in the passes of `latest`

    @property
    def sequence(self) -> Sequence:
        return self.context.sequence

    @property
    def running(self) -> Task | None:
        return self.task if self.is_waiting and self.has_begun else None


def make_room(sequence: Sequence, victims: list[Session], pages: Pages) -> list[Session] | None:
    """Reserves KV, taking it from the first of `victims`. Gives those, or None if it cannot."""
    victims = [victim for victim in victims if victim.sequence.pages]
    wanted = pages_for(len(sequence.tokens) + len(sequence.tree)) - len(sequence.pages)
    if wanted > pages.num_free + pages.num_held_only_by([v.sequence.pages for v in victims]):
        return None
    evicted: list[Session] = []
    while not sequence.reserve(len(sequence.tree)):
        evicted.append(victims[len(evicted)])
        evicted[-1].sequence.evict()
    return evicted
