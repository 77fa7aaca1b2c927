"""Which of a lane's requests run. Tenants share the slots, and so do the calls of each.

Nobody is stopped to make room. One who has less than a fair share starts past the limit, and the
slots of those who have more are not filled again as they end.
"""

import asyncio
import math
from bisect import insort
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count

from specfleet_common.errors import RequestError
from specfleet_common.protocol.keys import EntryKey
from specfleet_common.protocol.request import Request
from specfleet_common.protocol.share import Share

# How far past the limit a fair share may go: for a tenant's first request, for a call's first
# choice, and for any other. So there is always room for those who have least.
_FIRST_OF_TENANT, _FIRST_OF_CALL, _OTHER = 3.0, 2.0, 1.5
# This part more is for requests that are this many times shorter than those that fill the slots.
_EXPRESS = 8


@dataclass(eq=False)
class SlotClaim:
    """One request's claim to a slot."""

    slots: "Slots"
    share: Share
    number: int  # in the order of arrival
    max_tokens: float = math.inf
    granted: asyncio.Event = field(default_factory=asyncio.Event)

    @asynccontextmanager
    async def take(self, *, at_once: bool) -> AsyncIterator[None]:
        """Waits for a slot. `at_once` may pass the limit, for a stream that is being read."""
        self.slots.add(self, at_once=at_once)
        try:
            await self.granted.wait()
            yield
        finally:
            self.slots.remove(self)

    def overtakes(self, other: "SlotClaim") -> bool:
        if self.share.priority != other.share.priority:
            return self.share.priority < other.share.priority
        return self.max_tokens < other.max_tokens / _EXPRESS


@dataclass
class _Tenant:
    """One tenant's claims."""

    waiting: list[SlotClaim] = field(default_factory=list)  # by priority, then arrival
    running: set[SlotClaim] = field(default_factory=set)
    by_call: Counter[str] = field(default_factory=Counter)  # of those that run

    def next_in_line(self) -> SlotClaim:
        """Among those of the best priority, gives the first of the call that has fewest slots."""
        best = self.waiting[0]
        for claim in self.waiting:
            if claim.share.priority > best.share.priority or not self.by_call[best.share.call]:
                break
            if self.by_call[claim.share.call] < self.by_call[best.share.call]:
                best = claim
        return best


class Slots:
    """One lane's running and waiting requests."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._num_running = 0
        self._numbers = count()
        self._tenants: dict[str, _Tenant] = {}  # the one that was last given a slot is last

    def claim(self, request: Request | RequestError, key: EntryKey) -> SlotClaim:
        """Makes a request's claim, which counts for nothing until it is taken."""
        number = next(self._numbers)
        if isinstance(request, RequestError):
            return SlotClaim(self, Share("", str(key)), number)
        max_tokens = math.inf if request.max_tokens is None else request.max_tokens
        return SlotClaim(self, Share.of(request, str(key)), number, max_tokens)

    def set_limit(self, limit: int) -> None:
        has_grown = limit > self._limit
        self._limit = limit
        if has_grown:
            self._fill()

    def add(self, claim: SlotClaim, *, at_once: bool) -> None:
        tenant = self._tenants.setdefault(claim.share.tenant, _Tenant())
        if at_once or self._is_express(tenant, claim):
            self._start(tenant, claim)
        else:
            insort(tenant.waiting, claim, key=lambda one: (one.share.priority, one.number))
            self._fill()

    def remove(self, claim: SlotClaim) -> None:
        tenant = self._tenants[claim.share.tenant]
        if claim in tenant.running:
            tenant.running.remove(claim)
            tenant.by_call -= Counter([claim.share.call])
            self._num_running -= 1
        else:
            tenant.waiting.remove(claim)
        if not (tenant.running or tenant.waiting):
            del self._tenants[claim.share.tenant]
        self._fill()

    def _fill(self) -> None:
        while claim := self._next():
            tenant = self._tenants[claim.share.tenant]
            tenant.waiting.remove(claim)
            self._start(tenant, claim)

    def _start(self, tenant: _Tenant, claim: SlotClaim) -> None:
        tenant.running.add(claim)
        tenant.by_call[claim.share.call] += 1
        self._num_running += 1
        self._tenants[claim.share.tenant] = self._tenants.pop(claim.share.tenant)
        claim.granted.set()

    def _next(self) -> SlotClaim | None:
        if self._num_running >= _FIRST_OF_TENANT * self._limit:
            return None
        tenants = [tenant for tenant in self._tenants.values() if tenant.waiting]
        for tenant in sorted(tenants, key=lambda tenant: len(tenant.running)):
            if self._num_running < self._limit or not tenant.running:
                return tenant.next_in_line()
            if claim := self._short_of_its_share(tenant):
                return claim
        return None

    def _short_of_its_share(self, tenant: _Tenant) -> SlotClaim | None:
        """Finds a request that would be running if the slots had been shared from the start."""
        num_due = self._limit // len(self._tenants)
        num_calls = len(tenant.by_call)
        if num_calls >= num_due or self._num_running >= _FIRST_OF_CALL * self._limit:
            return None
        due_to_call = num_due // num_calls if self._num_running < _OTHER * self._limit else 1
        short = (one for one in tenant.waiting if tenant.by_call[one.share.call] < due_to_call)
        return next(short, None)

    def _is_express(self, tenant: _Tenant, claim: SlotClaim) -> bool:
        """Whether it is more urgent, or much shorter, than most of its tenant's running ones."""
        if not self._limit <= self._num_running < self._limit + self._limit // _EXPRESS:
            return False
        if tenant.waiting and tenant.waiting[0].share.priority < claim.share.priority:
            return False
        return 2 * sum(map(claim.overtakes, tenant.running)) > len(tenant.running)
