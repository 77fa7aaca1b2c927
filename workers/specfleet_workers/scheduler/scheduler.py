"""Keeps a worker's requests, and puts whatever is waiting into one pass."""

import time
from collections.abc import Callable, Container
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

import structlog

from specfleet_common.errors import FatalError, first_line
from specfleet_common.grammar.state import GrammarSpec, GrammarState
from specfleet_common.protocol.messages import Failed, Header, Job, Miss, Release, Reply, Started
from specfleet_common.telemetry.tracing import trace_id_in
from specfleet_workers.context import Context
from specfleet_workers.cost_model import CostModel
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.engine import Engine, is_out_of_memory, raise_if_fatal
from specfleet_workers.role import Role, Task, reply_to
from specfleet_workers.sampling.sampler import sample
from specfleet_workers.scheduler.quarantine import Key, Suspects
from specfleet_workers.scheduler.session import Session, make_room

# A request with no job for this long loses its KV to any other that needs it...
STALE_S = 10.0
# ...and after this long it is forgotten, in case Redis lost its release.
FORGOTTEN_S = 600.0
# A request that was answered this recently will be back.
RUNNING_S = 0.9
# A round's few new tokens are no prefill, and never wait for one.
_MAX_ROUND_TOKENS = 32
# Beside running requests, a prompt's chunk may take as long as this many plain passes.
_PREFILL_PASSES = 4.0
_GRAMMAR_POLL_S = 0.005
# A broken device would look like an idle worker, and so attract every new request.
_MAX_FAILED_PASSES = 5

Plan = list[tuple[Session, Chunk]]

log = structlog.get_logger()


@dataclass(frozen=True)
class Pass:
    parts: list[tuple[Job, int, bool]]  # each job, its rows, and whether they are a prefill
    started_ns: int
    ended_ns: int


class Scheduler:
    def __init__(
        self,
        name: str,
        engine: Engine,
        role: Role,
        cost_model: CostModel,
        compile_grammar: Callable[[GrammarSpec], GrammarState],
        prefill_chunk: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.last_pass: Pass | None = None  # that of the latest step
        self._name, self._engine, self._role, self._cost_model = name, engine, role, cost_model
        self._compile_grammar, self._compilers = compile_grammar, ThreadPoolExecutor(2)
        self._prefill_chunk, self._max_rows = prefill_chunk, engine.max_rows
        self._clock = clock
        self._sessions: dict[Key, Session] = {}  # oldest first
        self._suspects = Suspects(clock)
        self._replies: list[Reply] = []
        self._num_failed_passes = 0

    def __len__(self) -> int:
        return len(self._sessions)

    @property
    def owners(self) -> set[str]:
        return {owner for owner, _ in [*self._sessions, *self._suspects.waiting]}

    def receive(self, message: Header) -> None:
        key = (message.owner, message.request)
        if isinstance(message, Release):
            self._forget(key)
        elif isinstance(message, Job) and message.quarantined:
            self._suspects.waiting[key] = message
        elif isinstance(message, Job):
            self._accept(key, message)

    def tidy(self, dead_owners: Container[str]) -> None:
        for key in [*self._sessions, *self._suspects.waiting]:
            own = self._sessions.get(key)
            is_old = own and not own.is_waiting and self._clock() - own.touched_at > FORGOTTEN_S
            if is_old or key[0] in dead_owners:
                self._forget(key)

    def step(self) -> bool:
        """Runs one pass, if any job can go on. Returns whether another may follow at once."""
        self.last_pass, started = None, time.perf_counter()
        if self._announce_suspect():
            return True
        # Bulk requests come after all others, for rows and for KV.
        sessions = sorted(self._sessions.values(), key=lambda session: session.latest.bulk)
        if alone := self._suspects.current and self._sessions.get(self._suspects.current):
            sessions.insert(0, sessions.pop(sessions.index(alone)))
        allowed = sessions[:1] if alone else sessions
        for session in allowed:
            if session.is_waiting and not session.has_begun and session.context.is_ready:
                self._begin(session)
        if plan := self._plan(allowed, sessions) or self._plan_ahead(allowed):
            self._run(plan, started)
            return bool(self._suspects.waiting) or any(
                s.is_waiting or s.latest.ahead for s in sessions
            )
        return self._wait_for_grammars(allowed) or bool(alone and not alone.is_waiting)

    def take_replies(self) -> list[Reply]:
        replies, self._replies = self._replies, []
        return replies

    def _announce_suspect(self) -> bool:
        """Its owner has to hear of it first, since the worker may not outlive it."""
        suspects = self._suspects
        if key := suspects.current:
            if job := suspects.waiting.pop(key, None):
                self._accept(key, job)
            if (own := self._sessions.get(key)) and own.is_waiting:
                return False
            suspects.end_turn()
        others = self._sessions.values() if suspects.waiting else ()
        if job := suspects.begin_turn(
            others_run=any(s.is_waiting or self._is_away(s) for s in others)
        ):
            self._replies.append(Started(**reply_to(job, self._name)))
        return job is not None

    def _accept(self, key: Key, job: Job) -> None:
        session = self._sessions.get(key)
        if session is None and job.setup and not job.base:
            grammar = job.setup.grammar
            start = self._compilers.submit(self._compile_grammar, grammar) if grammar else None
            context = Context(job.setup, Sequence(self._engine.cache, job.setup.cache_salt), start)
            self._sessions[key] = Session(context, self._clock(), job)
            return
        if session and session.reply and not session.is_waiting and job == session.latest:
            self._replies.append(session.reply)  # the repeat crossed it, or Redis lost it
            return
        if session and session.is_waiting:
            old = session.latest
            if old.round == job.round:
                return
            if not session.has_begun and job.base == old.base + len(old.tokens):
                job = job.model_copy(update={"base": old.base, "tokens": old.tokens + job.tokens})
        if session is None or job.base > len(session.context.tokens):
            self._replies.append(Miss(**reply_to(job, self._name)))
            return
        session.latest, session.touched_at, session.busy_s = job, self._clock(), 0.0
        session.is_waiting, session.has_begun = True, False

    def _begin(self, session: Session) -> None:
        job = session.latest
        try:
            if job.base + len(job.tokens) == 0:
                raise ValueError("the context is empty")
            session.task, session.has_begun = (
                self._role.begin(job, session.context, session.task),
                True,
            )
            self._answer(session, session.task.start())
        except Exception as error:
            self._fail(session, error)

    def _wait_for_grammars(self, sessions: list[Session]) -> bool:
        """Briefly, because nothing in the inbox would tell us that one is compiled."""
        waiting = [s.context for s in sessions if s.is_waiting and not s.has_begun]
        if starts := [context.start for context in waiting if context.start]:
            wait(starts, _GRAMMAR_POLL_S, FIRST_COMPLETED)
        return bool(starts)

    def _plan(self, allowed: list[Session], everyone: list[Session]) -> Plan:
        waiting = [session for session in allowed if session.running]
        for session in waiting:
            session.sequence.borrow()
        num_rounds = sum(not self._is_prefill(session) for session in waiting)
        prefill_rows = self._prefill_chunk
        if num_rounds < len(waiting):
            if (
                not num_rounds
                and self._role.requests_return_soon
                and any(map(self._is_away, allowed))
            ):
                return []  # a prompt rides on the passes of running requests, which never queue
            if num_rounds:
                gentle = self._cost_model.costs.rows_within(_PREFILL_PASSES, prefill_rows)
                prefill_rows = min(prefill_rows, max(gentle, num_rounds))

        plan: Plan = []
        num_rows = 0
        for session in waiting:
            is_prefill = self._is_prefill(session)
            if (is_prefill and not prefill_rows) or not self._find_room(session, everyone):
                continue
            num_tokens = min(session.sequence.num_uncached, self._max_rows)
            chunk = Chunk(
                session.sequence, min(num_tokens, prefill_rows) if is_prefill else num_tokens
            )
            if plan and num_rows + chunk.num_rows > self._max_rows:
                break
            prefill_rows -= chunk.num_tokens * is_prefill
            num_rows += chunk.num_rows
            plan.append((session, chunk))
        return plan

    def _plan_ahead(self, sessions: list[Session]) -> Plan:
        """Work that nobody waits for takes only KV that is free."""
        return [
            (session, Chunk(session.sequence, 0))
            for session in sessions
            if session.latest.ahead
            and not session.is_waiting
            and not session.sequence.num_uncached
            and self._looks_ahead(session)
            and session.sequence.reserve(len(session.sequence.tree))
        ]

    def _looks_ahead(self, session: Session) -> bool:
        try:
            return session.task is not None and session.task.look_ahead()
        except Exception as error:
            self._fail(session, error)
            return False

    def _is_away(self, session: Session) -> bool:
        """Between two of its rounds."""
        return not session.is_waiting and self._clock() - session.touched_at < RUNNING_S

    def _is_prefill(self, session: Session) -> bool:
        """A prompt's last part too, or it would start a pass just ahead of running requests."""
        sequence = session.sequence
        is_part_read = session.reply is None and sequence.num_cached and sequence.num_uncached
        return bool(is_part_read) or sequence.num_uncached > min(
            _MAX_ROUND_TOKENS, self._prefill_chunk
        )

    def _find_room(self, session: Session, everyone: list[Session]) -> bool:
        """Takes KV only from later or stale requests, so that the first always finishes."""
        if not (task := session.running):
            return False  # it has just given way to another
        if session.sequence.reserve(len(session.sequence.tree)):
            return True
        place, now = everyone.index(session), self._clock()
        stale = [s for s in everyone[:place] if not s.is_waiting and now - s.touched_at > STALE_S]
        victims = stale + everyone[:place:-1]
        if (evicted := make_room(session.sequence, victims, self._engine.cache.pages)) is None:
            self._answer(session, task.without_room())
        for victim in evicted or ():
            if victim.running:
                self._answer(victim, victim.running.without_room())
        return evicted is not None

    def _run(self, plan: Plan, started: float) -> None:
        num_rows = sum(chunk.num_rows for _, chunk in plan)
        parts = [
            (s.latest, chunk.num_rows, self._is_prefill(s)) for s, chunk in plan if s.is_waiting
        ]
        started_ns = time.time_ns()
        try:
            outputs = self._engine.run([chunk for _, chunk in plan])
        except Exception as error:
            self._shrink(plan, num_rows, error)
            return
        self._num_failed_passes = 0
        self._max_rows = min(self._engine.max_rows, self._max_rows + 1 + self._max_rows // 16)
        pairs = zip((session for session, _ in plan), outputs, strict=True)
        rows = {session: logits for session, logits in pairs if session.task and len(logits)}
        sampled = sample(self._role, rows, self._engine.device)
        self.last_pass = Pass(parts, started_ns, time.time_ns()) if parts else None
        replies: list[tuple[Session, Reply | None]] = []
        for session, finish in sampled.items():
            try:
                replies.append((session, finish()))
            except Exception as error:
                if is_out_of_memory(error) and session.running and session.sequence.tree:
                    self._drop_tree(session, session.running)
                else:
                    self._fail(session, error)
        seconds = time.perf_counter() - started
        self._cost_model.record(num_rows, seconds, has_prompt=any(part[2] for part in parts))
        for session, _ in plan:
            session.busy_s += seconds
        for session, reply in replies:
            self._answer(session, reply)

    def _shrink(self, plan: Plan, num_rows: int, error: Exception) -> None:
        """Halves the batch until it fits the memory, or the request at fault is alone in it."""
        raise_if_fatal(error)
        session, chunk = plan[0]
        if not (task := session.running):
            for own, _ in plan:  # nobody waits for these
                own.task = None
            return
        if len(plan) > 1 or (is_out_of_memory(error) and num_rows > 1):
            log.warning("a pass failed; trying fewer rows", rows=num_rows, cause=first_line(error))
            self._max_rows = max(1, num_rows // 2)
            if len(plan) == 1 and chunk.nodes:
                self._drop_tree(session, task)
            return
        self._num_failed_passes += 1
        if self._num_failed_passes == _MAX_FAILED_PASSES:
            raise FatalError(f"every pass fails: {first_line(error)}") from error
        log.error("a pass failed", exc_info=error)
        self._fail(session, error)

    def _drop_tree(self, session: Session, task: Task) -> None:
        """A target then runs the root alone, and a drafter gives what it has."""
        session.sequence.commit(len(session.sequence.tokens), [])
        if reply := task.without_room():
            self._answer(session, reply)
            session.task = None

    def _answer(self, session: Session, reply: Reply | None) -> None:
        if reply and session.is_waiting:
            now = self._clock()
            times = {"held_s": now - session.touched_at, "busy_s": session.busy_s}
            reply = reply.model_copy(update=times)
            session.is_waiting, session.touched_at, session.reply = False, now, reply
        if reply:
            self._replies.append(reply)

    def _fail(self, session: Session, error: Exception) -> None:
        raise_if_fatal(error)
        session.sequence.evict()
        session.task, job, reason = None, session.latest, first_line(error)
        log.warning(
            "a job failed", request=job.request, trace=trace_id_in(job.traceparent), cause=reason
        )
        self._answer(session, Failed(**reply_to(job, self._name), reason=reason))

    def _forget(self, key: Key) -> None:
        self._suspects.waiting.pop(key, None)
        if session := self._sessions.pop(key, None):
            session.sequence.evict()
