"""The requests that a worker holds, and the state of their jobs."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from math import inf

from specfleet_common.grammar.state import GrammarSpec, GrammarState
from specfleet_common.protocol.messages import Job, Miss, Reply, Scored, Started
from specfleet_common.protocol.share import Share
from specfleet_workers.context import Context
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.cache.pages import pages_for
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.role import Task, reply_to
from specfleet_workers.scheduler.demand import Demand
from specfleet_workers.scheduler.quarantine import QuarantineQueue
from specfleet_workers.scheduler.records import RequestKey, key_of
from specfleet_workers.scheduler.room import by_right_to_kv

# A request that was answered this recently will be back.
RUNNING_S = 0.9
# A request with no job for this long loses its KV to any other that needs it...
STALE_S = 10.0
# ...and after this long it is forgotten, in case Redis lost its release.
FORGOTTEN_S = 600.0
# The oldest request of a lane outranks all others once a job of it has sat out this many passes.
STARVED_PASSES = 256
# A request with more tokens than this, or than half of the cache, gives KV to smaller ones.
_SMALL_TOKENS = 512


@dataclass
class Standing:
    """What the sharing remembers of a request from job to job."""

    share: Share
    came_at: float
    is_starved: bool = False
    # From its last reply to its next job. An owner that sends no share holds jobs back until all
    # the others are answered, and so must never be waited for.
    gap_s: float = 0.0

    @classmethod
    def of(cls, job: Job, now: float) -> "Standing":
        return cls(job.share, now) if job.share else cls(Share("", job.request), now, gap_s=inf)


@dataclass(eq=False)
class HeldRequest:
    """A row of the job table: one request's context, and how far its latest job has got."""

    context: Context
    touched_at: float  # when its latest job came or was answered
    latest: Job
    standing: Standing
    is_waiting: bool = True  # for the answer to `latest`
    has_begun: bool = False  # `task` is that of `latest`
    task: Task | None = None
    reply: Reply | None = None  # the last that was given
    busy_s: float = 0.0  # in the passes of `latest`
    num_missed: int = 0  # passes that `latest` has sat out since it last had rows
    num_missed_in_all: int = 0

    @property
    def sequence(self) -> Sequence:
        return self.context.sequence

    @property
    def num_tokens(self) -> int:
        return self.latest.base + len(self.latest.tokens)

    @property
    def is_new(self) -> bool:
        """Whether it is still at its prompt. Nobody waits for the next job of such a request."""
        return self.reply is None or isinstance(self.reply, Scored)

    @property
    def open_task(self) -> Task | None:
        """The task whose reply the owner is waiting for."""
        return self.task if self.is_waiting and self.has_begun else None

    def idle_s(self, now: float) -> float:
        """How long it has had no job."""
        return 0.0 if self.is_waiting else now - self.touched_at

    def demand(self, now: float, max_gap_s: float, *, is_runnable: bool) -> Demand:
        """Describes it for `plan`. Others wait for it if its last gap was within `max_gap_s`."""
        sequence, standing = self.sequence, self.standing
        is_running = not (self.is_waiting or self.is_new) and self.idle_s(now) < RUNNING_S
        return Demand(
            pages=sequence.pages,
            num_pages=pages_for(len(sequence.tokens) + len(sequence.tree)),
            num_tokens=len(sequence.tokens),
            num_cached=sequence.num_cached,
            num_nodes=len(sequence.tree),
            num_cached_nodes=sequence.num_cached_nodes,
            is_new=self.is_new,
            is_runnable=is_runnable,
            is_stale=self.idle_s(now) > STALE_S,
            is_expected=is_running and standing.gap_s <= max_gap_s,
            is_bulk=self.latest.bulk,
            share=standing.share,
            came_at=standing.came_at,
            num_missed=self.num_missed,
            is_scored=sequence.first_scored is not None,
            holds_state=bool(sequence.recurrence and sequence.recurrence.is_held),
        )


@dataclass
class JobTable:
    """The requests that a worker holds. Jobs go in, and replies collect until they are taken.

    A job may come twice, overtake the one before it, or name a base that the worker lacks.
    """

    worker: str
    cache: KVCache
    start_grammar: Callable[[GrammarSpec], GrammarState]
    clock: Callable[[], float]
    requests: dict[RequestKey, HeldRequest] = field(default_factory=dict)  # oldest first
    quarantine: QuarantineQueue = field(default_factory=QuarantineQueue)
    replies: list[Reply] = field(default_factory=list)

    @property
    def owners(self) -> set[str]:
        return {key.owner for key in [*self.requests, *self.quarantine.waiting]}

    def accept(self, job: Job) -> None:
        """Makes `job` its request's latest, unless it is a repeat or a miss."""
        request = self.requests.get(key := key_of(job))
        if request is None and job.setup and not job.base:
            grammar = job.setup.grammar
            start = self.start_grammar(grammar) if grammar else None
            context = Context(job.setup, Sequence(self.cache, job.setup.cache_salt), start)
            self.requests[key] = HeldRequest(
                context, self.clock(), job, Standing.of(job, self.clock())
            )
            return
        if request and request.reply and not request.is_waiting and job == request.latest:
            self.replies.append(request.reply)  # the repeat crossed it, or Redis lost it
            return
        if request and request.is_waiting:
            old = request.latest
            if old.round == job.round:
                return
            if not request.has_begun and job.base == old.base + len(old.tokens):
                job = job.model_copy(update={"base": old.base, "tokens": old.tokens + job.tokens})
        if request is None or job.base > len(request.context.tokens):
            self.replies.append(Miss(**reply_to(job, self.worker)))
            return
        if request.standing.gap_s < inf:
            request.standing.gap_s = request.idle_s(self.clock())
        self.requests[key] = HeldRequest(
            request.context,
            self.clock(),
            job,
            request.standing,
            task=request.task,
            reply=request.reply,
        )

    def announce_quarantined(self) -> bool:
        """Moves the quarantine's turns on, and returns whether one has begun.

        The owner has to hear of it before the job runs, since the worker may not outlive it.
        """
        quarantine = self.quarantine
        if key := quarantine.current:
            if job := quarantine.waiting.pop(key, None):
                self.accept(job)
            if key in self.requests and self.requests[key].is_waiting:
                return False
            quarantine.end_turn(self.clock())
        if not quarantine.waiting:
            return False
        now = self.clock()
        others_run = any(request.idle_s(now) < RUNNING_S for request in self.requests.values())
        if job := quarantine.begin_turn(now, others_run=others_run):
            self.replies.append(Started(**reply_to(job, self.worker)))
        return job is not None

    def in_order(self) -> list[HeldRequest]:
        """Orders requests by their right to KV, with bulk ones last.

        A quarantined job's turn comes before them all, and then a starved request.
        """
        current = self.quarantine.current and self.requests[self.quarantine.current]
        most = min(_SMALL_TOKENS, self.cache.capacity // 2)
        ordered: list[HeldRequest] = []
        for is_bulk in (False, True):
            if lane := [one for one in self.requests.values() if one.latest.bulk == is_bulk]:
                lane[0].standing.is_starved |= lane[0].num_missed_in_all >= STARVED_PASSES
                sized = [(one.standing.share, one.num_tokens > most) for one in lane]
                ordered += map(lane.__getitem__, by_right_to_kv(sized))
        return sorted(ordered, key=lambda one: (one is not current, not one.standing.is_starved))

    def count_missed(self, served: Container[HeldRequest]) -> bool:
        """Notes a pass. Returns whether it left out the job of a request past its prompt."""
        left_jobs = False
        for request in self.requests.values():
            if request in served:
                request.num_missed = 0
            elif request.is_waiting:
                request.num_missed += 1
                request.num_missed_in_all += 1
                left_jobs |= not request.is_new
        return left_jobs

    def answer(self, request: HeldRequest, reply: Reply | None, *, left_jobs: bool = False) -> None:
        """Queues `reply`, if any. A job's first reply ends it, and carries its times."""
        if reply and request.is_waiting:
            now = self.clock()
            times = {"held_s": now - request.touched_at, "busy_s": request.busy_s}
            request.reply = reply = reply.model_copy(update=times | {"left_jobs": left_jobs})
            request.is_waiting = False
            request.touched_at = now
        if reply:
            self.replies.append(reply)

    def forget(self, key: RequestKey) -> None:
        self.quarantine.waiting.pop(key, None)
        if request := self.requests.pop(key, None):
            request.context.close()

    def tidy(self, dead_owners: Container[str]) -> None:
        """Forgets the requests of `dead_owners`, and those that have long had no job."""
        for key in [*self.requests, *self.quarantine.waiting]:
            is_old = key in self.requests and self.requests[key].idle_s(self.clock()) > FORGOTTEN_S
            if is_old or key.owner in dead_owners:
                self.forget(key)
