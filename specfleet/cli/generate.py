"""`specfleet generate`: one answer, streamed to the terminal."""

import json
import re
import sys
import time
from typing import Any, TextIO

import structlog

from specfleet.client.session import Session, check
from specfleet.local.launcher import local_fleet
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.protocol.events import (
    DoneEvent,
    ErrorEvent,
    LastEvent,
    StartEvent,
    TokensEvent,
    as_json,
)
from specfleet_common.protocol.member import is_ready
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.settings import Settings

# A model's text must not be able to command the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

log = structlog.get_logger()


async def generate(
    settings: Settings, request: dict[str, Any], *, num_drafts: int, prints_json: bool
) -> None:
    # A request that is wrong in itself is refused before any model loads.
    checked = check(request, compiles=True)
    if isinstance(checked, RequestError):
        last: LastEvent = ErrorEvent.of(checked)
    elif settings.redis_url:
        last = await _stream(settings, request, quiet=prints_json)
    else:
        num_drafts = num_drafts if checked.speculation == "auto" else 0
        async with local_fleet(settings, num_drafts=num_drafts) as fleet:
            last = await fleet.watch(_stream(fleet.settings, request, quiet=prints_json))
    if prints_json:
        print(json.dumps(as_json(last)))
    if isinstance(last, ErrorEvent):
        raise FatalError(f"{last.message} ({last.code})")


async def _stream(settings: Settings, request: dict[str, Any], *, quiet: bool) -> LastEvent:
    async with connect(settings) as streams, Session(streams) as session:
        members, wanted = await Registry(streams).members(), settings.target
        served = {member.model.name for member in members if member.role != "draft"}
        if served and "model_name" in wanted.model_fields_set and wanted.model_name not in served:
            log.warning("that fleet has its own model", served=min(served), asked=wanted.model_name)
        if not is_ready(members):
            log.warning("waiting for an orchestrator and a target", namespace=settings.namespace)
        arrivals: list[tuple[float, int]] = []  # when, and how many tokens
        try:
            with await session.send(request) as call:
                async for event in call:
                    if isinstance(event, TokensEvent):
                        arrivals.append((time.monotonic(), len(event.token_ids)))
                        if not quiet:
                            _show(event.reasoning, sys.stderr)
                            _show(event.text, sys.stdout)
        finally:
            if arrivals and not quiet:
                _show("\n", sys.stdout)
    assert isinstance(event, LastEvent)
    if call.start and isinstance(event, DoneEvent):
        _log_summary(call.start, event, arrivals)
    return event


def _show(text: str, stream: TextIO) -> None:
    if stream.isatty():
        text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))
    stream.buffer.write(text.encode(stream.encoding, errors="backslashreplace"))
    stream.flush()


def _log_summary(start: StartEvent, done: DoneEvent, arrivals: list[tuple[float, int]]) -> None:
    rate = {}
    if arrivals and (decode_s := arrivals[-1][0] - arrivals[0][0]) > 0.01:
        rate["tokens_per_s"] = round(sum(count for _, count in arrivals[1:]) / decode_s, 1)
    log.info(
        "done",
        finish_reason=done.finish_reason,
        tokens=len(done.token_ids),
        target_passes=done.stats["target_passes"],
        **rate,
        seed=start.seed,
    )
