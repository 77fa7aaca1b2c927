"""Keeps a worker's requests, and puts whatever is waiting into one pass."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

import structlog

from common.errors import FatalError, first_line
from common.grammar.state import GrammarSpec, GrammarState
from common.messages import Failed, Header, Job, Miss, Release, Reply
from workers.context import Context
from workers.engine.batch import Chunk
from workers.engine.engine import Engine
from workers.engine.pages import pages_for
from workers.engine.sequence import Sequence
from workers.role import Role, Task, reply_to

# A request with no job for this long loses its KV to any other that needs it...
STALE_S = 10.0
# ...and after this long its owner is taken for dead.
FORGOTTEN_S = 600.0
# A round's few new tokens are no prefill, and never wait for one.
_MAX_ROUND_TOKENS = 32
_GRAMMAR_POLL_S = 0.005
# A broken device would look like an idle worker, and so attract every new request.
_MAX_FAILED_PASSES = 5

log = structlog.get_logger()


@dataclass
class _Session:
    context: Context
    touched_at: float
    job: Job | None = None  # the one in progress
    task: Task | None = None  # the latest
    has_begun: bool = False  # `task` is that of `job`

    @property
    def sequence(self) -> Sequence:
        return self.context.sequence


class Scheduler:
    def __init__(
        self,
        name: str,
        engine: Engine,
        role: Role,
        compile_grammar: Callable[[GrammarSpec], GrammarState],
        prefill_chunk: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._name, self._engine, self._role = name, engine, role
        self._compile_grammar, self._compilers = compile_grammar, ThreadPoolExecutor(2)
        self._prefill_chunk = prefill_chunk
        self._clock = clock
        self._sessions: dict[tuple[str, str], _Session] = {}  # oldest first
        self._replies: list[Reply] = []
        self._num_failed_passes = 0

    def __len__(self) -> int:
        return len(self._sessions)

    def receive(self, message: Header) -> None:
        key = (message.owner, message.request)
        if isinstance(message, Release):
            self._forget(key)
        elif isinstance(message, Job):
            self._accept(key, message)

    def step(self) -> bool:
        """Runs one pass, if any job can go on. Returns whether another may follow at once."""
        for key, session in list(self._sessions.items()):
            if session.job is None and self._clock() - session.touched_at > FORGOTTEN_S:
                self._forget(key)
            elif session.job and not session.has_begun and session.context.is_ready:
                self._begin(session, session.job)
        if not (plan := self._plan()):
            return self._wait_for_grammars()
        try:
            outputs = self._engine.run([chunk for _, chunk in plan])
        except Exception as error:
            self._num_failed_passes += 1
            if self._num_failed_passes == _MAX_FAILED_PASSES:
                raise FatalError(f"every pass fails: {first_line(error)}") from error
            log.exception("a pass failed")
            for session, _ in plan:
                self._fail(session, error)
            return True
        self._num_failed_passes = 0
        for (session, _), logits in zip(plan, outputs, strict=True):
            try:
                if session.task and len(logits) and (reply := session.task.advance(logits)):
                    self._finish(session, reply)
            except Exception as error:
                self._fail(session, error)
        return any(session.job for session in self._sessions.values())

    def take_replies(self) -> list[Reply]:
        replies, self._replies = self._replies, []
        return replies

    def _accept(self, key: tuple[str, str], job: Job) -> None:
        session = self._sessions.get(key)
        if session is None and job.setup and not job.base:
            grammar = job.setup.grammar
            start = self._compilers.submit(self._compile_grammar, grammar) if grammar else None
            context = Context(job.setup, Sequence(self._engine.cache, job.setup.cache_salt), start)
            session = self._sessions[key] = _Session(context, self._clock())
        if session is None or job.base > len(session.context.tokens):
            self._replies.append(Miss(**reply_to(job, self._name)))
        elif not (session.job and session.job.round == job.round):  # not a repeat of it
            session.job, session.has_begun = job, False

    def _begin(self, session: _Session, job: Job) -> None:
        try:
            if job.base + len(job.tokens) == 0:
                raise ValueError("the context is empty")
            outcome = self._role.begin(job, session.context, session.task)
        except Exception as error:
            self._fail(session, error)
            return
        session.task = None if isinstance(outcome, Reply) else outcome
        session.has_begun = True
        if isinstance(outcome, Reply):
            self._finish(session, outcome)

    def _wait_for_grammars(self) -> bool:
        """Briefly, because nothing in the inbox would tell us that one is compiled."""
        waiting = [s.context for s in self._sessions.values() if s.job and not s.has_begun]
        if starts := [context.start for context in waiting if context.start]:
            wait(starts, _GRAMMAR_POLL_S, FIRST_COMPLETED)
        return bool(starts)

    def _plan(self) -> list[tuple[_Session, Chunk]]:
        plan = []
        prefill_rows = self._prefill_chunk
        sessions = list(self._sessions.values())
        for age, session in enumerate(sessions):
            if session.job is None or session.task is None or not session.has_begun:
                continue
            num_tokens = session.sequence.num_uncached
            is_prefill = num_tokens > min(_MAX_ROUND_TOKENS, self._prefill_chunk)
            if is_prefill and not prefill_rows:
                continue
            if not self._make_room(session, sessions[:age], sessions[age + 1 :]):
                if reply := session.task.without_room():
                    self._finish(session, reply)
                continue
            if is_prefill:
                num_tokens = min(num_tokens, prefill_rows)
                prefill_rows -= num_tokens
            plan.append((session, Chunk(session.sequence, num_tokens)))
        return plan

    def _make_room(self, session: _Session, older: list[_Session], younger: list[_Session]) -> bool:
        """Takes KV only from younger or stale requests, so that the oldest always finishes."""
        sequence = session.sequence
        if sequence.reserve(len(sequence.tree)):
            return True
        stale = [s for s in older if s.job is None and self._clock() - s.touched_at > STALE_S]
        victims = [victim for victim in [*stale, *reversed(younger)] if victim.sequence.pages]
        within_reach = len(sequence.pages) + self._engine.cache.pages.num_free
        within_reach += sum(len(victim.sequence.pages) for victim in victims)
        if within_reach < pages_for(len(sequence.tokens) + len(sequence.tree)):
            return False
        while not sequence.reserve(len(sequence.tree)):
            victim = victims.pop(0)
            victim.sequence.evict()
            if (
                victim.job
                and victim.has_begun
                and victim.task
                and (reply := victim.task.without_room())
            ):
                self._finish(victim, reply)
        return True

    def _finish(self, session: _Session, reply: Reply) -> None:
        session.job, session.touched_at = None, self._clock()
        self._replies.append(reply)

    def _fail(self, session: _Session, error: Exception) -> None:
        session.sequence.evict()
        if job := session.job:
            log.warning("a job failed", request=job.request, cause=first_line(error))
            self._finish(session, Failed(**reply_to(job, self._name), reason=first_line(error)))

    def _forget(self, key: tuple[str, str]) -> None:
        if session := self._sessions.pop(key, None):
            session.sequence.evict()
