"""`specfleet top`: members, load, what limits the speed, and running requests, live."""

import asyncio
import os
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import zip_longest
from typing import Annotated

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text
from typer import Option

from specfleet.cli.flags import with_settings
from specfleet.console.status import read_status
from specfleet.console.terminal import plain_console, plain_table, printable
from specfleet.local import signals
from specfleet.trace.explanation import explain
from specfleet_common.errors import first_line
from specfleet_common.redis.connection import connect
from specfleet_common.redis.retries import TRANSIENT
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings
from specfleet_common.telemetry.live import LiveRequest, LiveView, read_views
from specfleet_common.telemetry.profile import Profile

_DEPTHS_SHOWN = 8


@with_settings({})
def top(
    settings: Settings,
    interval: Annotated[float, Option(min=0.1, max=3600, help="Seconds between updates.")] = 1.0,
    once: Annotated[bool, Option("--once", help="Print one view, as a pipe gets.")] = False,
) -> None:
    """Watch the fleet's members, its requests, and what limits their speed. q ends it."""
    with suppress(signals.Stopped):
        signals.run(_top(settings, interval, once=once))


async def _top(settings: Settings, interval_s: float, *, once: bool) -> None:
    console = plain_console()
    async with connect(settings) as streams:
        if once or not sys.stdout.isatty() or console.is_dumb_terminal:
            console.print(await read_screen(streams))
            return
        with _quit_key() as ended, Live(console=console, screen=True, auto_refresh=False) as live:
            while not ended.is_set():
                try:
                    live.update(await read_screen(streams), refresh=True)
                except TRANSIENT as error:
                    live.update(Text(f"waiting for Redis: {first_line(error)}"), refresh=True)
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), interval_s)


async def read_screen(streams: Streams) -> RenderableType:
    status = await read_status(streams)
    views = await read_views(streams, status.members)
    parts: list[RenderableType] = [Text(status.headline(), style="bold")]
    if views:
        parts += map(Text, _rates(views))
        parts += ["", *_explanation(views)]
    if status.members:
        parts += ["", status.member_table()]
    if requests := [request for view in views for request in view.requests]:
        parts += ["", _request_table(requests)]
    return Group(*parts)


def _rates(views: list[LiveView]) -> Iterator[str]:
    num_running = sum(sum(view.running.values()) for view in views)
    tokens = sum(view.tokens_per_s for view in views)
    rounds = sum(view.rounds_per_s for view in views)
    offered = [sum(counts) for counts in zip_longest(*(v.offered for v in views), fillvalue=0)]
    accepted = [sum(counts) for counts in zip_longest(*(v.accepted for v in views), fillvalue=0)]
    yield f"{num_running} running, {tokens:.1f} tokens/s, {rounds:.1f} rounds/s"
    by_depth = [
        f"{depth + 1}:{_share(accepted[depth], count)}"
        for depth, count in enumerate(offered[:_DEPTHS_SHOWN])
        if count
    ]
    depths = f", by depth {' '.join(by_depth)}" if by_depth else ""
    yield f"accepted {_share(sum(accepted), sum(offered))}{depths}"


def _explanation(views: list[LiveView]) -> Iterator[RenderableType]:
    """Explains the busy orchestrators' requests together, or else the last that any had."""
    if num_earlier := sum(view.profile is None for view in views):
        which = f"{num_earlier} of {len(views)} orchestrators"
        yield Text(f"no times from {which}: an earlier release does not report them")
    known = [view for view in views if view.profile and view.profile.total_s > 0]
    if not known:
        if num_earlier < len(views):
            yield Text("idle: send a request to see where its time goes")
        return
    if idle_s := min(view.idle_s for view in known):
        yield Text(f"idle for {timedelta(seconds=round(idle_s))}; before that:")
    latest = [view for view in known if view.idle_s == idle_s]
    profile = Profile.total(view.profile for view in latest if view.profile)
    yield explain(profile, max(latest, key=lambda view: view.tokens_per_s).setup)


def _request_table(requests: list[LiveRequest]) -> Table:
    table = plain_table(
        "request", "state", ">age", ">prompt", ">tokens", ">rounds", ">accepted", "trace"
    )
    id_width, trace_width = (36, 32) if plain_console().width >= 120 else (20, 8)
    for request in sorted(requests, key=lambda request: (not request.is_running, request.sent_at)):
        state = "decode" if request.rounds else "prefill" if request.is_running else "waiting"
        table.add_row(
            printable(
                request.id if len(request.id) <= id_width else f"{request.id[: id_width - 1]}…"
            ),
            state,
            f"{max(0.0, time.time() - request.sent_at):.0f} s",
            *(str(n or "") for n in (request.prompt_tokens, request.tokens, request.rounds)),
            _share(request.accepted, request.offered),
            printable(request.trace_id[:trace_width]),
        )
    return table


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"


@contextmanager
def _quit_key() -> Iterator[asyncio.Event]:
    """Yields an event that is set when q is pressed."""
    pressed = asyncio.Event()
    if not sys.stdin.isatty():
        yield pressed
        return
    keys = sys.stdin.fileno()
    loop = asyncio.get_running_loop()

    def read() -> None:
        if not (typed := os.read(keys, 64)) or b"q" in typed.lower():
            pressed.set()

    before = termios.tcgetattr(keys)
    tty.setcbreak(keys)
    loop.add_reader(keys, read)
    try:
        yield pressed
    finally:
        loop.remove_reader(keys)
        with suppress(termios.error):  # the terminal is gone
            termios.tcsetattr(keys, termios.TCSADRAIN, before)
