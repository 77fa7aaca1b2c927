"""Who is in the fleet: each member keeps one expiring record alive."""

import os
from contextlib import suppress

from pydantic import ValidationError

from specfleet_common.protocol.member import Member
from specfleet_common.redis.streams import Streams

HEARTBEAT_S = 1.0
_LEFT_TTL_S = 60


class Registry:
    """The members of one namespace."""

    def __init__(self, streams: Streams) -> None:
        self._redis = streams.redis
        self._keys = streams.keys

    async def announce(self, member: Member, ttl_s: float) -> None:
        pipeline, ttl_ms = self._redis.pipeline(), round(1000 * ttl_s)
        pipeline.set(self._keys.member(member.name), member.model_dump_json(), px=ttl_ms)
        pipeline.sadd(self._keys.members, member.name)
        # The set lasts as long as its longest-lived member.
        pipeline.pexpire(self._keys.members, ttl_ms, nx=True)
        pipeline.pexpire(self._keys.members, ttl_ms, gt=True)
        await pipeline.execute()

    async def leave(self, name: str, *, was_stopped: bool = False) -> None:
        """Removes a member. `was_stopped` says that no request is to blame for its going."""
        pipeline = self._redis.pipeline()
        if was_stopped:
            pipeline.set(self._keys.member(f"{name}:stopped"), 1, ex=_LEFT_TTL_S)
        pipeline.delete(self._keys.member(name), self._keys.inbox(name))
        pipeline.srem(self._keys.members, name)
        await pipeline.execute()

    async def was_stopped(self, name: str) -> bool:
        return bool(await self._redis.exists(self._keys.member(f"{name}:stopped")))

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
