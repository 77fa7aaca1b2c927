"""One run: gives the contenders their turns, and records each answer as it comes."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack

import structlog

from specfleet.bench.contenders.base import AnswerError
from specfleet.bench.contenders.startup import Contenders
from specfleet.bench.machine import describe_machine
from specfleet.bench.plan import RunPlan
from specfleet.bench.record import ContenderInfo, PrefixTrial, Record, Sample, Turn
from specfleet.bench.workload import Body
from specfleet_common.errors import FatalError, quote
from specfleet_common.settings import Settings

_MAX_FAILED_TURNS = 3
_PREFIX_TRIALS = 3
_SUFFIX_TOKENS = 16
_ANY_VOCABULARY = range(32, 256)
_SHARED_SALT = "requests that name one cache_salt gain by each other, and by their own repeats"

log = structlog.get_logger()


def new_record(plan: RunPlan, baseline: str) -> Record:
    return Record(
        workload=plan.workload.name,
        baseline=baseline,
        machine=describe_machine(),
        options={
            "concurrencies": plan.concurrencies,
            "requests": plan.num_requests,
            "repeats": plan.num_repeats,
            "max_tokens": max(body["max_tokens"] for body in plan.workload.bodies),
        },
        contenders={name: ContenderInfo(kind=plan.kind_of(name)) for name in plan.names},
        cases=plan.workload.cases,
        prefix_tokens=plan.prefix_tokens,
        notes=[_SHARED_SALT] * any(body.get("cache_salt") for body in plan.workload.bodies),
    )


async def measure(
    settings: Settings, plan: RunPlan, record: Record, save: Callable[[], None]
) -> None:
    """Does one whole run. What it has measured is in `record`, however it ends."""
    async with AsyncExitStack() as stack:
        contenders = Contenders(settings, plan, record, stack)
        await contenders.start()
        await contenders.watch(_TurnRunner(plan, contenders, record, save).run())
        await contenders.note_departures()
        record.is_complete = True


class _TurnRunner:
    """Runs a plan's turns and prefix trials. A contender that keeps failing is dropped."""

    def __init__(
        self, plan: RunPlan, contenders: Contenders, record: Record, save: Callable[[], None]
    ) -> None:
        self._plan = plan
        self._contenders = contenders
        self._record = record
        self._save = save
        self._failed_turns = dict.fromkeys(plan.names, 0)  # in a row

    async def run(self) -> None:
        await self._warm_up()
        schedule = list(self._schedule())
        num_done = dict.fromkeys(self._plan.concurrencies, 0)
        for step, (concurrency, cases) in enumerate(schedule, 1):
            names = self._fit_for(concurrency)
            number = num_done[concurrency]
            num_done[concurrency] += 1
            # Going first, or after a given rival, must favour nobody for long.
            for place in range(len(names)):
                name = names[(number + place) % len(names)]
                turn = Turn(contender=name, concurrency=concurrency, number=number)
                await self._take(turn, cases)
                log.info(
                    f"turn {step} of {len(schedule)}",
                    contender=name,
                    concurrency=concurrency,
                    tokens=sum(sample.num_tokens for sample in turn.samples),
                    seconds=round(turn.seconds or 0, 2),
                )
                self._judge(turn)
                self._after_turn()
        if self._plan.prefix_tokens:
            for _ in range(_PREFIX_TRIALS * self._plan.num_repeats):
                await self._try_prefix(self._plan.prefix_tokens)
                self._after_turn()

    def _after_turn(self) -> None:
        self._contenders.note_peak_memory()
        self._save()

    async def _warm_up(self) -> None:
        for name in self._plan.names:
            for body in self._plan.workload.warm_up():
                if error := (await self._ask(name, body)).error:
                    raise FatalError(f"{name} failed its warm-up: {error!r}")

    def _schedule(self) -> Iterator[tuple[int, list[int]]]:
        """Yields each turn's concurrency and cases. At concurrency 1, a turn is one request."""
        plan = self._plan
        for _ in range(plan.num_repeats if plan.num_requests else 0):
            for concurrency in plan.concurrencies:
                count = max(plan.num_requests, concurrency)
                cases = [index % len(plan.workload.cases) for index in range(count)]
                for of_turn in [cases] if concurrency > 1 else [[case] for case in cases]:
                    yield concurrency, of_turn

    def _fit_for(self, concurrency: int) -> list[str]:
        return [
            name
            for name, num_failed in self._failed_turns.items()
            if num_failed < _MAX_FAILED_TURNS
            and (concurrency == 1 or name not in self._plan.transformers_modes)
        ]

    async def _take(self, turn: Turn, cases: list[int]) -> None:
        waiting = iter(cases)

        async def client() -> None:
            for case in waiting:
                sample = await self._ask(turn.contender, self._plan.workload.bodies[case])
                sample.case = case
                turn.samples.append(sample)

        self._record.turns.append(turn)
        started_at = time.perf_counter()
        async with asyncio.TaskGroup() as clients:
            for _ in range(turn.concurrency):
                clients.create_task(client())
        turn.seconds = time.perf_counter() - started_at

    async def _ask(self, name: str, body: Body) -> Sample:
        try:
            async with asyncio.timeout(self._plan.timeout_s):
                return await self._contenders.by_name[name].answer(body)
        except AnswerError as error:
            return Sample(error=str(error))
        except TimeoutError:
            return Sample(error=f"no whole answer in {self._plan.timeout_s:g} s")

    def _judge(self, turn: Turn) -> None:
        name = turn.contender
        errors = [sample.error for sample in turn.samples if sample.error]
        if errors:
            log.warning(f"{name} failed", requests=len(errors), cause=quote(errors[0]))
        has_failed = len(errors) == len(turn.samples)
        self._failed_turns[name] = self._failed_turns[name] + 1 if has_failed else 0
        if self._failed_turns[name] == _MAX_FAILED_TURNS:
            self._record.notes.append(f"{name} was dropped after {_MAX_FAILED_TURNS} failed turns")

    async def _try_prefix(self, num_tokens: int) -> None:
        """Times two prompts with one prefix. Prefill takes as long for any, so it is random."""
        name = next(iter(self._plan.fleet_modes))
        prefix = random.choices(_ANY_VOCABULARY, k=num_tokens)
        shared = {"cache_salt": secrets.token_hex(8), "temperature": 0, "max_tokens": 8}
        samples = []
        for token in random.sample(_ANY_VOCABULARY, 2):
            suffix = [token, *random.choices(_ANY_VOCABULARY, k=_SUFFIX_TOKENS - 1)]
            samples.append(await self._ask(name, shared | {"prompt_token_ids": prefix + suffix}))
            if error := samples[-1].error:
                raise FatalError(f"--prefix {num_tokens}: {error}")
        self._record.prefix_trials.append(PrefixTrial(cold=samples[0], repeated=samples[1]))
