"""Who gets a slot, in cases worked out by hand."""

import random
from itertools import count

from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.protocol.request import validate_request
from specfleet_orchestrator.queue.slots import Slots


class Line:
    """A lane's slots, and the requests that have come to them."""

    def __init__(self, limit):
        self.slots = Slots(limit)
        self._numbers = count()

    def send(self, number=1, call=None, **fields):
        claims = []
        for index in range(number):
            named = {"id": f"{call}.{index}"} if call else {}
            request = validate_request({"prompt": "red"} | named | fields)
            key = EntryKey(Lane.INTERACTIVE, f"1-{next(self._numbers)}")
            claims.append(claim := self.slots.claim(request, key))
            self.slots.add(claim, at_once=False)
        return claims

    def end(self, claims):
        for claim in claims:
            self.slots.remove(claim)


def running(claims):
    return [index for index, claim in enumerate(claims) if claim.granted.is_set()]


def test_one_tenants_requests_keep_to_the_limit_and_their_order():
    line = Line(4)
    claims = line.send(10)
    assert running(claims) == [0, 1, 2, 3]
    line.end(claims[1:3])
    assert running(claims) == [0, 1, 2, 3, 4, 5]


def test_a_newcomer_starts_past_the_limit_with_up_to_its_share():
    line = Line(8)
    greedy = line.send(30, tenant="greedy")
    modest = line.send(30, tenant="modest")
    assert (len(running(greedy)), len(running(modest))) == (8, 4)
    line.end(greedy[:4])
    assert (len(running(greedy)), len(running(modest))) == (8, 4)
    line.end([modest[0], greedy[4]])
    assert (len(running(greedy)), len(running(modest))) == (9, 5)


def test_the_choices_of_a_call_count_as_one_request():
    line = Line(8)
    choices = line.send(64, call="many")
    assert (len(running(choices)), len(running(line.send(20)))) == (8, 7)


def test_a_freed_slot_goes_to_the_best_priority_of_the_tenant_that_has_fewest():
    line = Line(2)
    first = line.send(2)
    waiting = [*line.send(priority=5), *line.send(), *line.send(priority=-1), *line.send()]
    order = []
    ending = first[0]
    for _ in waiting:
        line.end([ending])
        (place,) = set(running(waiting)) - set(order)
        order.append(place)
        ending = waiting[place]
    assert order == [2, 1, 3, 0]


def test_priority_takes_nothing_from_another_tenant():
    line = Line(2)
    urgent = line.send(9, tenant="urgent", priority=-(10**9))
    calm = line.send(2, tenant="calm")
    line.end([urgent[0], calm[0]])
    assert (running(urgent), running(calm)) == ([0, 1], [0, 1])


def test_a_few_urgent_or_much_shorter_requests_pass_a_tenants_long_ones():
    line = Line(16)
    line.send(20, max_tokens=8000)
    assert running(line.send(max_tokens=4000)) == []
    assert running([*line.send(max_tokens=4), *line.send(2, priority=-1)]) == [0, 1]


def test_no_number_of_tenants_passes_three_times_the_limit():
    line = Line(4)
    assert len(running([line.send(tenant=f"tenant {n}")[0] for n in range(50)])) == 12


def test_a_raised_limit_starts_those_that_wait():
    line = Line(1)
    claims = line.send(5)
    line.slots.set_limit(3)
    assert running(claims) == [0, 1, 2]


def test_whatever_comes_and_goes_no_slot_is_idle_while_a_request_waits():
    line, claims, rng = Line(8), [], random.Random(0)
    for step in range(600):
        if claims and rng.random() < 0.6:
            line.end([claims.pop(rng.randrange(len(claims)))])
        else:
            fields = {"tenant": rng.choice("abc"), "priority": rng.randrange(3)}
            claims += line.send(rng.choice([1, 1, 4]), call=f"call{step}", **fields)
        assert min(8, len(claims)) <= len(running(claims)) <= 24
