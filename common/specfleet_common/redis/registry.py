"""Who is in the fleet: each member keeps one expiring record alive."""

import os
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from specfleet_common.protocol.member import Member
from specfleet_common.redis.lifeline.scripts import run_with_rules, source
from specfleet_common.redis.streams import Streams

HEARTBEAT_S = 1.0
_LEFT_TTL_S = 60


class Registry:
    """The members of one namespace."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._redis = streams.redis
        self._keys = streams.keys

    async def announce(self, member: Member, ttl_s: float) -> None:
        keys = [self._keys.members, self._keys.member(member.name)]
        record = member.model_dump_json()
        await self._run("announce", keys, member.name, record, round(1000 * ttl_s))

    async def leave(self, name: str, *, was_stopped: bool = False) -> None:
        """Removes a member. `was_stopped` says that no request is to blame for its going."""
        keys = [self._keys.members, self._keys.member(name), self._keys.inbox(name)]
        await self._run("leave", keys, name, _LEFT_TTL_S if was_stopped else 0)

    async def lost(self, judge: str) -> set[str]:
        """Names the members that have lost their lifelines, and whose records have yet to expire.

        `judge` is the member that asks. It finds no more of them while its lifeline is in doubt.
        """
        return set(map(os.fsdecode, await self._run("judge", [self._keys.members], judge)))

    async def members(self) -> list[Member]:
        names = sorted(os.fsdecode(name) for name in await self._redis.smembers(self._keys.members))
        records = await self._redis.mget([self._keys.member(n) for n in names]) if names else []
        members = []
        for name, record in zip(names, records, strict=True):
            if record is None:
                await self._redis.srem(self._keys.members, name)
                continue
            with suppress(ValidationError):  # a role that only a later release knows
                members.append(Member.model_validate_json(record))
        return members

    async def _run(self, script: str, keys: list[str], *arguments: str | int) -> Any:
        return await run_with_rules(self._streams, source(script), keys, *arguments)
