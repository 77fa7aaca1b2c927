"""Who owns an entry: leases, takeover, hand-over, and quarantine of requests that kill owners.

The pending entry is the lease, and its delivery count holds the request's deaths. Each owner
that dies adds one, up to QUARANTINE_AT, and a new token clears them. In quarantine, requests take
their risky steps one at a time, each with one more death written down first. That stays only if
the process dies during the step, so neighbours and requests that merely wait never get further.

An owner that was only cut off has not died. The next takeover finds that its lifeline has returned,
and takes that death back.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from specfleet_common.protocol.keys import GROUP, EntryKey, Lane
from specfleet_common.redis.lifeline.scripts import run_with_rules
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_orchestrator.interrupt import Interrupt
from specfleet_orchestrator.queue import lua
from specfleet_orchestrator.queue.intake import MAX_TAKEN

QUARANTINE_AT = 2
MAX_OWNER_DEATHS = 4
# The consumer that holds what was handed over.
_NOBODY = "nobody"
_DAY_MS = 86_400_000


@dataclass(frozen=True)
class Lease:
    """Our hold on one entry."""

    key: EntryKey
    is_takeover: bool = False
    deaths: int = 0  # of its earlier owners, since its last token


class Leases:
    """One orchestrator's leases, in both lanes."""

    def __init__(self, streams: Streams, owner: str, lease_s: float) -> None:
        self._streams = streams
        self._owner = owner
        self._lease_ms = round(1000 * lease_s)
        self._quarantine = asyncio.Lock()

    async def renew(self, lane: Lane, entry_ids: list[str]) -> list[EntryKey]:
        """Renews the leases on these entries, and returns those that are no longer ours."""
        lost = await self._run("renew", lane, *entry_ids) if entry_ids else []
        return [EntryKey(lane, entry_id.decode()) for entry_id in lost]

    async def take_over(self, lane: Lane, held: Iterable[str], *, expired: bool) -> list[Lease]:
        """Takes entries that nobody serves. Without `expired`, no lease counts as run out."""
        lease_ms = self._lease_ms if expired else 365 * _DAY_MS
        # An entry of our own may be on its way to us. After this long, its reply was lost.
        stray_ms = min(self._lease_ms, 1000)
        keys = [self._streams.keys.lane(lane), self._streams.keys.deaths(EntryKey(lane, ""))]
        names = GROUP, self._owner, _NOBODY
        limits = lease_ms, stray_ms, QUARANTINE_AT, MAX_OWNER_DEATHS, MAX_TAKEN, _DAY_MS
        script = lua.source("take_over")
        taken = await run_with_rules(self._streams, script, keys, *names, *limits, *held)
        return [Lease(EntryKey(lane, name.decode()), True, deaths) for name, deaths in taken]

    async def hand_over(self, lane: Lane, kept: list[str]) -> None:
        """Frees all our entries but `kept`, for any orchestrator to take at once."""
        await with_retries(lambda: self._run("hand_over", lane, _NOBODY, _DAY_MS, *kept))

    @asynccontextmanager
    async def risky_step(
        self, lease: Lease, waiting: Interrupt | None = None
    ) -> AsyncIterator[bool]:
        """Goes around a step that could kill the process. Yields whether it is in quarantine."""
        async with AsyncExitStack() as stack:
            if is_quarantined := lease.deaths >= QUARANTINE_AT:
                async with waiting.allowed() if waiting else nullcontext():
                    await stack.enter_async_context(self._quarantine)
                stack.push_async_callback(self._set_deaths, lease.key, lease.deaths)
                await self._set_deaths(lease.key, lease.deaths + 1)
            yield is_quarantined

    async def _set_deaths(self, key: EntryKey, deaths: int) -> None:
        await with_retries(lambda: self._run("set_deaths", key.lane, key.id, deaths))

    async def _run(self, script: str, lane: Lane, *arguments: str | int) -> Any:
        keys = [self._streams.keys.lane(lane)]
        source = lua.source(script)
        return await self._streams.run_script(source, keys, GROUP, self._owner, *arguments)
