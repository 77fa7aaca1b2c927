"""Runs an orchestrator or a target in this process."""

import atexit
import os
import sys

from specfleet.local import signals
from specfleet.local.imports import long_lived
from specfleet_common.model.card import load_card
from specfleet_common.protocol.member import Member
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.settings import Settings
from specfleet_common.telemetry.logs import configure_logging
from specfleet_common.telemetry.tracing import tracing


def run_orchestrator(settings: Settings) -> None:
    with long_lived():
        from specfleet_orchestrator.service import Orchestrator

    configure_logging(settings, "orchestrator")
    signals.run(read_members(settings))  # an unreachable Redis is reported before any download
    # transformers would import torch, which costs seconds and 200 MB, only because it is there.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    with long_lived():
        card = load_card(settings.target)

    async def serve() -> None:
        async with connect(settings) as streams:
            await Orchestrator(settings, card, streams, tracer).serve()

    with tracing("orchestrator", settings) as tracer:
        signals.run(serve())


def run_target(settings: Settings) -> None:
    configure_logging(settings, "target")
    members = signals.run(read_members(settings))
    limit_spinning()
    with long_lived():
        from specfleet_workers.service import load_worker

    try:
        with tracing("target", settings) as tracer:
            signals.run(load_worker("target", settings, members).serve(tracer))
    except BaseException as ending:
        if settings.target.tensor_parallel > 1:
            # Once the cause is printed. NCCL's own clean-up would wait for ranks that are gone.
            atexit.register(os._exit, getattr(ending, "exit_code", 1))
        raise


def limit_spinning() -> None:
    """Must be called before torch loads."""
    # Idle OpenMP threads spin for milliseconds, on cores that the other worker needs by then.
    # This is long enough to bridge the gaps within a pass.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")


async def read_members(settings: Settings) -> list[Member]:
    async with connect(settings) as streams:
        return await Registry(streams).members()
