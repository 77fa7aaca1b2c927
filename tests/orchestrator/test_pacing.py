"""The budget and the lockstep."""

import asyncio

from orchestrator.budget import Budget
from orchestrator.lockstep import Lockstep


def test_trees_shrink_as_a_target_fills():
    assert [Budget(7).nodes(16, load) for load in (1, 2, 4, 8, 9, 64)] == [7, 7, 3, 1, 0, 0]


def test_a_drafter_that_keeps_missing_rests_and_a_hit_brings_it_back():
    budget, drafted = Budget(7), []
    for _ in range(200):
        drafted.append(not budget.resting)
        budget.record(num_drafted=int(drafted[-1]), num_accepted=0)
    assert all(drafted[:6])
    assert 5 <= sum(drafted[100:]) <= 7
    budget.record(num_drafted=1, num_accepted=1)
    budget.record(num_drafted=1, num_accepted=0)
    assert not budget.resting


async def settled(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return task.done()


def lockstep_of(*requests, max_hold_s=1000):
    lockstep = Lockstep(max_hold_s)
    for request in requests:
        lockstep.join(request)
    return lockstep


async def test_a_request_waits_for_the_others_and_a_newcomer_does_not():
    lockstep = lockstep_of("a", "b")
    first = asyncio.create_task(lockstep.arrive("a"))
    assert await settled(asyncio.create_task(lockstep.arrive("newcomer")))
    assert not first.done()
    await lockstep.arrive("b")
    assert await settled(first)


async def test_one_that_joins_during_a_pass_waits_for_that_pass():
    lockstep = lockstep_of("a")
    await lockstep.arrive("a")
    lockstep.join("b")
    assert not await settled(second := asyncio.create_task(lockstep.arrive("b")))
    lockstep.leave("a")
    assert await settled(second)


async def test_a_straggler_is_waited_for_only_once():
    lockstep = lockstep_of("a", "straggler", max_hold_s=0.01)
    await lockstep.arrive("a")
    assert await settled(asyncio.create_task(lockstep.arrive("a")))
