"""The fleets behind a gateway, and the choice among them by a call's `model`."""

import asyncio
import time
from contextlib import suppress

from redis.exceptions import RedisError

from specfleet.client.session import Session
from specfleet.gateway.readiness import Readiness, check_ready, read_fleet
from specfleet_common.errors import RequestError, invalid, quote
from specfleet_common.protocol.events import Json
from specfleet_common.protocol.member import Member
from specfleet_common.protocol.request import move_store_to_salt
from specfleet_common.redis.registry import Registry

# Fields that change no answer, each with the flag of an orchestrator that would not refuse it.
_DISPENSABLE_FIELDS = {
    "tenant": "knows_tenants",
    "priority": "knows_tenants",
    "prediction": "knows_prediction",
    "return_origins": "knows_origins",
}
_RECHECK_S = 1.0


class Fleet:
    """One namespace, as a gateway knows it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.readiness = Readiness(session)
        self.record: Json = {}  # the last that was read, so its model is known while it is away
        self._registry = Registry(session.streams)
        self._orchestrators: list[Member] = []
        self._recheck_at = 0.0
        self._checking = asyncio.Lock()

    async def look(self) -> Json | None:
        """Gives its record now, or None if it is away."""
        with suppress(RequestError):
            self.record = await read_fleet(self.session)
            return self.record
        return None

    async def suit(self, requests: list[Json]) -> None:
        """Drops or rewrites newer fields while an orchestrator that would refuse them runs."""
        given = set(requests[0])
        for name, flag in _DISPENSABLE_FIELDS.items():
            if name in given and not await self._all_have(flag):
                for request in requests:
                    request.pop(name, None)
        if "store" in given and not await self._all_have("knows_store"):
            for request in requests:
                move_store_to_salt(request)

    async def _all_have(self, flag: str) -> bool:
        """Whether that is set in the record of every orchestrator."""
        async with self._checking:
            if time.monotonic() >= self._recheck_at:
                with suppress(RedisError):
                    members = await self._registry.members()
                    self._orchestrators = [one for one in members if one.role == "orchestrator"]
                self._recheck_at = time.monotonic() + _RECHECK_S
        return all(getattr(member, flag) for member in self._orchestrators)


class Fleets:
    """All of a gateway's fleets, in the order of its setting."""

    def __init__(self, sessions: list[Session]) -> None:
        self.all = list(map(Fleet, sessions))

    async def choose(self, model: str | None) -> Fleet:
        """Gives the fleet that serves `model`, once it is ready. A sole fleet checks the name."""
        fleet = self.all[0] if len(self.all) == 1 else await self._find(model)
        fleet.record = await fleet.readiness.check()
        return fleet

    async def records(self) -> list[Json]:
        """Gives the record of each model that is served. Raises if there is none."""
        records = list(filter(None, await self._look())) or [await self.all[0].readiness.fleet()]
        return list({record["model"]: record for record in reversed(records)}.values())[::-1]

    async def max_context(self) -> int | None:
        return max((record["max_context"] for record in await self._look() if record), default=None)

    async def check_any_ready(self) -> None:
        checks = (check_ready(fleet.session) for fleet in self.all)
        outcomes = await asyncio.gather(*checks, return_exceptions=True)
        if all(isinstance(outcome, BaseException) for outcome in outcomes):
            raise next(one for one in outcomes if isinstance(one, BaseException))

    async def _look(self) -> list[Json | None]:
        return await asyncio.gather(*(fleet.look() for fleet in self.all))

    async def _find(self, model: str | None) -> Fleet:
        records = await self._look()
        serving = [
            (fleet, bool(record and record["ready"]))
            for fleet, record in zip(self.all, records, strict=True)
            if fleet.record and fleet.record["model"] == model
        ]
        if serving:
            return max(serving, key=lambda pair: pair[1])[0]
        served = served_models(await self.records())
        if model is None:
            raise invalid("model", f"is required; this gateway serves {served}")
        unseen = [fleet.session.streams.keys.namespace for fleet in self.all if not fleet.record]
        problem = f"this gateway serves {served}, not {quote(model)}"
        problem += f"; it has not yet seen a fleet in {', '.join(unseen)}" * bool(unseen)
        raise RequestError("model_not_found", problem, "model")


def served_models(records: list[Json]) -> str:
    return " and ".join(repr(record["model"]) for record in records)
