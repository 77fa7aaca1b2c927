"""Who owns an entry: leases, takeover, hand-over, and requests that kill their owners.

The pending entry is the lease, and its delivery count holds the request's strikes. Each owner
that dies adds one, up to SUSPECT, and a new token clears them. A suspect takes its risky steps
alone and under one more strike, which stays only if the process dies during that step. So
neighbours, and requests that merely wait, never get past SUSPECT.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any

from specfleet_common.protocol.keys import GROUP
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_orchestrator.interrupt import Interrupt
from specfleet_orchestrator.queue import lua
from specfleet_orchestrator.queue.intake import BATCH, Lane, Ticket

SUSPECT, CONDEMNED = 2, 4
# The consumer that holds what was handed over.
_NOBODY = "nobody"
_DAY_MS = 86_400_000


class Leases:
    def __init__(self, streams: Streams, owner: str, lease_s: float) -> None:
        self._streams, self._owner = streams, owner
        self._lease_ms = round(1000 * lease_s)
        self._trials = asyncio.Lock()

    async def renew(self, lane: Lane, entry_ids: list[str]) -> list[str]:
        """Returns those that are no longer ours."""
        lost = await self._run("renew", lane, *entry_ids) if entry_ids else []
        return [entry_id.decode() for entry_id in lost]

    async def take_over(self, lane: Lane, held: Iterable[str], *, expired: bool) -> list[Ticket]:
        """Without `expired`, leaves alone what other orchestrators hold."""
        lease_ms = self._lease_ms if expired else 365 * _DAY_MS
        # An entry of our own may be on its way to us. After this long, its reply was lost.
        stray_ms = min(self._lease_ms, 1000)
        taken = await self._run(
            "take_over", lane, _NOBODY, lease_ms, stray_ms, SUSPECT, BATCH, *held
        )
        return [Ticket(lane, entry_id.decode(), strikes) for entry_id, strikes in taken]

    async def hand_over(self, lane: Lane, kept: Iterable[str]) -> None:
        await self._run("hand_over", lane, _NOBODY, _DAY_MS, *kept)

    @asynccontextmanager
    async def trial(self, ticket: Ticket, waiting: Interrupt | None = None) -> AsyncIterator[bool]:
        """Around a step that could kill the process. Yields whether this is a suspect."""
        async with AsyncExitStack() as held:
            if (strikes := ticket.strikes or 0) >= SUSPECT:
                async with waiting.allowed() if waiting else nullcontext():
                    await held.enter_async_context(self._trials)
                held.push_async_callback(self._strike, ticket, strikes)
                await self._strike(ticket, strikes + 1)
            yield strikes >= SUSPECT

    async def _strike(self, ticket: Ticket, strikes: int) -> None:
        await with_retries(lambda: self._run("strike", ticket.lane, ticket.entry_id, strikes))

    async def _run(self, name: str, lane: Lane, *arguments: str | int) -> Any:
        script = self._streams.script(lua.source(name))
        return await script([lane.stream], [GROUP, self._owner, *arguments])
