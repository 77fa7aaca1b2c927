"""One orchestrator's memory: who may use which answers, and for how long."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from weakref import WeakValueDictionary

import structlog
from redis.exceptions import ResponseError

from specfleet_common.errors import first_line
from specfleet_common.protocol.request import UNCHECKED_TENANT, Request
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import OrchestratorSettings
from specfleet_orchestrator.memory.recall import Recall
from specfleet_orchestrator.memory.room import Room
from specfleet_orchestrator.memory.scope import Answer, Scope

SWEEP_S = 2.0
_CHECKED_AT_ONCE = 256
_MAX_ANSWER_SHARE = 4  # of a longer answer, only the start is kept
_EXPIRIES = """
local times = {}
for i, key in ipairs(KEYS) do times[i] = redis.call('PEXPIRETIME', key) end
return times
"""

log = structlog.get_logger()


class Memory:
    """The answers that this orchestrator has finished, apart by tenant and `cache_salt`.

    Redis has the last word on what is kept. Anybody may delete a result there and tell nobody, so
    a scope's results are looked for whenever a request wants it, and all of them now and then.
    """

    def __init__(self, settings: OrchestratorSettings, streams: Streams) -> None:
        self._settings = settings
        self._streams = streams
        self._room = Room(settings.memory_tokens)
        # A scope lives while it has an answer, a request or work.
        self._scopes: WeakValueDictionary[tuple[str, str], Scope] = WeakValueDictionary()
        self._working: dict[Scope, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()  # so that however many scopes work, the loop waits for one

    @property
    def size(self) -> int:
        """How much of `memory_tokens` is in use."""
        return self._room.size

    def recall(self, request: Request) -> Recall | None:
        """Gives a request its source of guesses, if it may have one."""
        if request.speculation == "off" or request.tokenize_only:
            return None
        if (scope := self._scope_of(request)) is None:
            return None
        recall = scope.recall()
        self._wake(scope)
        return recall

    def remember(
        self,
        request: Request,
        tokens: Sequence[int],
        num_prompt_tokens: int,
        result_id: str,
        expires_at_ms: int,
    ) -> None:
        """Keeps the answer in `tokens`, whose result Redis now holds until `expires_at_ms`."""
        most = self._settings.memory_tokens // _MAX_ANSWER_SHARE
        end = min(len(tokens), num_prompt_tokens + most)
        is_wanted = request.is_stored and end > num_prompt_tokens and expires_at_ms > 0
        if not is_wanted or (scope := self._scope_of(request)) is None:
            return
        key = self._streams.keys.results(result_id)
        self._room.add(scope.add(key, expires_at_ms, tokens, num_prompt_tokens, end))
        while excess := self._room.excess():
            self._forget(excess)
        self._wake(scope)

    async def sweep_forever(self) -> None:
        """Frees the answers that no request has asked for since their results went."""
        try:
            while True:
                await asyncio.sleep(SWEEP_S)
                await self._check(self._room)
        finally:
            for task in self._working.values():
                task.cancel()

    async def settle(self) -> None:
        """Waits until every index is up to date."""
        while self._working:
            await asyncio.gather(*self._working.values())

    def _scope_of(self, request: Request) -> Scope | None:
        has_tenant = request.tenant and not request.tenant.startswith(UNCHECKED_TENANT)
        may_have_one = has_tenant or request.cache_salt or self._settings.memory_shared
        if not (may_have_one and self._settings.memory_tokens):
            return None
        name = request.tenant, request.cache_salt
        return self._scopes.get(name) or self._scopes.setdefault(name, Scope(request.tenant))

    def _forget(self, answer: Answer) -> None:
        if answer in answer.scope.answers:
            self._room.remove(answer)
            answer.scope.remove(answer)
            self._wake(answer.scope)

    def _wake(self, scope: Scope) -> None:
        async def work() -> None:
            try:
                await scope.work(self._check, self._turn)
            finally:
                del self._working[scope]

        if scope.has_work and scope not in self._working:
            self._working[scope] = asyncio.create_task(work())

    async def _check(self, answers: Iterable[Answer]) -> None:
        """Forgets those whose results are gone, or are no longer as they were written."""
        listed = list(answers)
        for start in range(0, len(listed), _CHECKED_AT_ONCE):
            batch = listed[start : start + _CHECKED_AT_ONCE]
            keys = [answer.result_key for answer in batch]
            try:
                expiries = await with_retries(partial(self._streams.run_script, _EXPIRIES, keys))
            except ResponseError as error:
                log.warning("dropped answers that Redis would not check", cause=first_line(error))
                expiries = [None] * len(batch)
            for answer, expires_at_ms in zip(batch, expiries, strict=True):
                if expires_at_ms != answer.expires_at_ms:
                    self._forget(answer)
