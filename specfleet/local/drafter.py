"""Runs the draft role in this process, with the model that suits the fleet's target."""

import asyncio
import time
from math import inf

import structlog

from specfleet.local import signals
from specfleet.local.drafter_choice import NothingToRunError, choose_model
from specfleet.local.imports import long_lived
from specfleet.local.roles import limit_spinning, read_members
from specfleet_common.errors import DrafterRefusedError, FatalError
from specfleet_common.model.card import ModelIdentity
from specfleet_common.model.drafters import AUTO
from specfleet_common.protocol.member import Member, served_model
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import HEARTBEAT_S, Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings
from specfleet_common.telemetry.logs import configure_logging
from specfleet_common.telemetry.monitoring import Monitor
from specfleet_common.telemetry.tracing import tracing

# A drafter that stands by tries again after this long to load a relative that would not.
_RETRY_S = 600.0

log = structlog.get_logger()


def run_drafter(settings: Settings, *, stands_by: bool = False) -> None:
    """Drafts until it is stopped. With nothing to run it returns, unless it `stands_by`."""
    configure_logging(settings, "draft")
    limit_spinning()
    while True:
        members = signals.run(read_members(settings))
        try:
            _serve(settings, members)
            continue
        except NothingToRunError as cause:
            has_failed = cause.__cause__ is not None
            (log.warning if has_failed else log.info)(f"no drafter runs: {cause}")
        if not stands_by:
            return
        signals.run(_stand_by(settings, served_model(members), _RETRY_S if has_failed else inf))


def _serve(settings: Settings, members: list[Member]) -> None:
    """Returns when the fleet turns out to have a target that the drafter was not loaded for."""
    choice = choose_model(settings, served_model(members))
    with long_lived():
        from specfleet_workers.service import load_worker

    draft = settings.draft.model_copy(update={"model_name": choice.name})
    chosen = settings.model_copy(update={"draft": draft})
    with tracing("draft", settings) as tracer:
        try:
            worker = load_worker("draft", chosen, members, choice.target)
        except FatalError as error:
            if settings.draft.model_name != AUTO:
                raise
            raise NothingToRunError(str(error)) from error
        try:
            signals.run(worker.serve(tracer))
        except DrafterRefusedError:
            log.info("the fleet has another target now; loading again")


async def _stand_by(settings: Settings, served: ModelIdentity | None, seconds: float) -> None:
    """Stays healthy outside the fleet, for so long or until that serves another model."""

    async def is_always_ready(_: Streams) -> None:
        pass

    deadline = time.monotonic() + seconds
    with Monitor(settings, "draft").serving(is_always_ready):
        async with connect(settings) as streams:
            registry = Registry(streams)
            while time.monotonic() < deadline:
                await asyncio.sleep(HEARTBEAT_S)
                if served_model(await with_retries(registry.members)) not in (None, served):
                    return
