"""Sends the lines that have no answer yet through the bulk lane, and writes the rest in order."""

import asyncio
import sys
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from itertools import chain
from typing import Any

from redis.exceptions import RedisError

from specfleet.batch.input_store import InputStore
from specfleet.batch.lines import InputLine, OpenAILine
from specfleet.batch.output import OutputFile
from specfleet.batch.progress import BatchProgress
from specfleet.batch.records import OutputRecord
from specfleet.batch.resume import ResumePoint
from specfleet.batch.waiting import reason_to_wait
from specfleet.client.remote_request import RemoteRequest
from specfleet.client.session import Session
from specfleet.gateway.fleets import Fleet
from specfleet.local.launcher import local_fleet
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.protocol.events import ErrorEvent, LastEvent
from specfleet_common.redis.connection import connect
from specfleet_common.settings import Settings

_RETRY_DELAYS_S = (0.0, 2.0)
_PAUSE_S = 0.1  # nobody watches these tokens come
_TICK_S = 10.0
_KEPT_RESULTS = 256


class BatchRun:
    """One run over the input, with at most `window` requests out at once."""

    def __init__(
        self,
        settings: Settings,
        store: InputStore,
        output: OutputFile,
        *,
        window: int,
        drop_stale: bool,
    ) -> None:
        self._settings = settings
        self._store = store
        self._output = output
        self._drop_stale = drop_stale
        self._lines_out, self._requests_out = asyncio.Semaphore(window), asyncio.Semaphore(window)
        self._num_out = 0
        # Memory forgets an answer with its result. A private Redis goes with the run anyway.
        self._max_kept = 0 if settings.redis_url else _KEPT_RESULTS
        self._kept: deque[RemoteRequest] = deque()

    async def run(self, *, num_drafts: int) -> int:
        """Completes the output, and returns how many lines failed."""
        target = self._settings.target
        async with AsyncExitStack() as stack:
            if self._settings.redis_url:
                await self._connect(stack, self._settings)
                self._resume((await self._session.fleet() or {}).get("model"))
            else:
                self._resume(target.served_model_name or target.model_name)
            try:
                missing = self._missing()
                first = next(missing, None)
                if first and self._settings.redis_url:
                    await self._answer_all(chain([first], missing))
                elif first:  # only now is it worth loading a model
                    starting = local_fleet(self._settings, num_drafts=num_drafts)
                    fleet = await stack.enter_async_context(starting)
                    await self._connect(stack, fleet.settings)
                    await fleet.watch(self._answer_all(chain([first], missing)))
            except asyncio.CancelledError:
                advice = "; leave the output in place and run the same command to go on"
                self._progress.report("stopped" + (advice if self._output.can_resume else ""))
                raise
        self._output.finish()
        self._progress.report("done")
        return self._progress.num_failed

    async def _connect(self, stack: AsyncExitStack, settings: Settings) -> None:
        streams = await stack.enter_async_context(connect(settings))
        self._session = await stack.enter_async_context(Session(streams, pause_s=_PAUSE_S))
        self._fleet = Fleet(self._session)

    def _resume(self, model: str | None) -> None:
        resume = ResumePoint(self._store, self._output, model, drop_stale=self._drop_stale)
        resume.apply()
        self._model = resume.model
        self._num_in_place = resume.num_in_place
        self._token = self._output.pending.start_run()
        self._progress = BatchProgress(len(self._store), self._store.kind.unit, resume)
        if not self._store:
            self._progress.warn("the input holds no requests")
        self._places = self._store.places(resume.num_in_place)
        self._next_place = next(self._places, None)

    def _missing(self) -> Iterator[InputLine]:
        """Yields the lines that need the fleet, and delivers the others on its way."""
        for line in self._store.lines(self._num_in_place):
            self._reached = line.number
            if kept := self._output.pending.get(line.digest):
                self._deliver(line, kept, is_kept=True)
            elif isinstance(line.requests, RequestError):
                self._deliver(line, line.refusal(line.requests))
            else:
                yield line

    async def _answer_all(self, lines: Iterator[InputLine]) -> None:
        shares_terminal = not self._output.can_resume and sys.stdout.isatty()
        try:
            with self._progress.bar(wanted=not shares_terminal):
                async with asyncio.TaskGroup() as everything:
                    ticks = everything.create_task(self._tick_forever())
                    async with asyncio.TaskGroup() as answers:
                        for line in lines:
                            await self._lines_out.acquire()
                            answers.create_task(self._answer(line))
                    ticks.cancel()
        except ExceptionGroup as failures:
            failure: Exception = failures
            while isinstance(failure, ExceptionGroup):
                failure = failure.exceptions[0]
            raise failure from None

    async def _tick_forever(self) -> None:
        streams = self._session.streams
        is_stalled = False
        while True:
            with suppress(RedisError):  # the requests say so themselves
                if reason := await reason_to_wait(streams, self._num_out, is_stalled=is_stalled):
                    self._progress.warn(reason, namespace=self._settings.namespace)
            num_before = self._progress.num_done
            await asyncio.sleep(_TICK_S)
            is_stalled = self._progress.num_done == num_before
            self._progress.tick()

    async def _answer(self, line: InputLine) -> None:
        assert not isinstance(line.requests, RequestError)
        if isinstance(line, OpenAILine):
            await self._fleet.suit(line.requests)
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._ask(request, f"batch-{self._token}-{line.digest}.{n}"))
                for n, request in enumerate(line.requests)
            ]
        remotes, lasts = zip(*(task.result() for task in tasks), strict=True)
        if failure := next(filter(None, map(_failure, lasts)), None):
            self._deliver(line, line.refusal(failure))
        else:
            self._check_model(remotes[0].start.model)
            self._deliver(line, line.answer([remote.start for remote in remotes], list(lasts)))
        self._kept += remotes
        while len(self._kept) > self._max_kept:  # so that Redis's memory stays flat too
            await self._kept.popleft().forget()
        self._lines_out.release()

    async def _ask(
        self, request: dict[str, Any], request_id: str
    ) -> tuple[RemoteRequest, LastEvent]:
        """Sends a request, and again if it fails in passing or another model answered it.

        The first id is that of the run before a kill, whose work the fleet may have or hold.
        """
        delays_s = iter(_RETRY_DELAYS_S)
        async with self._requests_out:
            while True:
                remote = await self._session.send(request | {"id": request_id}, bulk=True)
                self._num_out += 1
                failure = _failure(last := await remote.last())
                self._num_out -= 1
                is_transient = failure and failure.retryable and failure.code != "timeout"
                is_old = remote.start and self._model not in (None, remote.start.model)
                if not (is_transient or is_old) or (delay_s := next(delays_s, None)) is None:
                    return remote, last
                await remote.forget()
                await asyncio.sleep(delay_s)
                request_id = f"batch-{uuid.uuid4().hex}"

    def _check_model(self, model: str) -> None:
        self._model = self._model or model
        if model != self._model:
            raise FatalError(
                f"the fleet now serves {model}, and {self._output.name} holds answers of "
                f"{self._model}. Choose another output, or run again with --drop-stale"
            )

    def _deliver(self, line: InputLine, record: OutputRecord, *, is_kept: bool = False) -> None:
        """Adds a record to those pending, and writes all whose turn has come."""
        pending = self._output.pending
        self._progress.add(line.number, record, is_kept=is_kept)
        if not is_kept:
            pending.put([record])
        # Not past `_missing`, which would then take a written line for one without an answer.
        while self._next_place and self._next_place[0] <= self._reached:
            if not (waiting := pending.get(self._next_place[1])):
                break
            self._output.append(waiting.at(self._next_place[0]))
            self._next_place = next(self._places, None)


def _failure(last: LastEvent) -> RequestError | None:
    if isinstance(last, ErrorEvent):
        return last.as_error()
    if last.finish_reason == "cancelled":  # most likely by our own Ctrl-C, in the run before
        return RequestError("unavailable", "the request was cancelled")
    return None
