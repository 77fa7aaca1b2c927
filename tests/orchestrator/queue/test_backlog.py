"""Who is refused when the backlog is full."""

from itertools import count

from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.protocol.share import Share
from specfleet_orchestrator.queue.backlog import Backlog, Queued

MB = 2**20


class Door:
    """A backlog on a fake clock. Requests are numbered as they come."""

    def __init__(self, limit, max_bytes=256 * MB):
        self.now = 0.0
        self.held = []
        self.refused = []
        self._backlog = Backlog(limit, max_bytes, lambda: self.now)
        self._numbers = count()

    def send(self, times=1, tenant="", call=None, size=100, age_s=0.0, is_waiting=True):
        for _ in range(times):
            number = next(self._numbers)

            def refuse(error, number=number):
                assert error.code == "overloaded"
                self.refused.append(number)
                self.held.remove(number)

            queued = Queued(Share(tenant, call or str(number)), size, lambda: is_waiting, refuse)
            self.held.append(number)
            self._backlog.admit(self._key(number), queued, len(self.held) - 1, age_s)

    def end(self, number):
        self.held.remove(number)
        self._backlog.end(self._key(number))

    def _key(self, number):
        return EntryKey(Lane.INTERACTIVE, f"{number}-0")


def test_a_burst_is_judged_by_the_backlog_that_it_met_however_late_it_is_read():
    door = Door(4)
    for number in range(10):
        door.now += 1
        door.send(age_s=door.now)
        if number in door.held:
            door.end(number)
    assert door.refused == list(range(4, 10))
    door.now += 1
    door.send(4, age_s=0.5)
    assert door.held == [10, 11, 12, 13]


def test_later_requests_that_overtook_a_large_one_do_not_count_against_it():
    backlog = Backlog(2, MB, lambda: 1.0)
    refusals = []
    for number in (1, 2, 3, 0):
        key = EntryKey(Lane.INTERACTIVE, f"{number}-0")
        queued = Queued(Share("", key.id), 100, lambda: True, refusals.append)
        backlog.admit(key, queued, 0, age_s=0.0 if number else 1.0)
        backlog.end(key)
    assert not refusals


def test_another_tenant_takes_the_places_of_a_floods_newest_until_they_are_even():
    door = Door(6)
    door.send(7, tenant="flood")
    door.send(5, tenant="other")
    assert door.refused == [6, 5, 4, 3, 10, 11]


def test_a_single_request_takes_the_place_of_a_large_calls_choice():
    door = Door(4)
    door.send(4, call="many")
    door.send()
    assert door.held == [0, 1, 2, 4]


def test_a_running_request_is_never_refused():
    door = Door(2)
    door.send(2, tenant="flood", is_waiting=False)
    for tenant in "abc":
        door.send(tenant=tenant)
    assert door.refused == [4]


def test_one_tenants_large_requests_leave_memory_for_others():
    door = Door(100, max_bytes=32 * MB)
    door.send(4, tenant="large", size=8 * MB)
    door.send(tenant="large")
    door.send(tenant="other", size=8 * MB)
    assert door.refused == [2, 3]
    door.end(0)
    door.send(tenant="large", size=4 * MB)
    assert door.refused == [2, 3]
