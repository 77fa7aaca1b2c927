"""The budget and the lockstep."""

import asyncio

from orchestrator.budget import DrafterRest, tree_limits
from orchestrator.lockstep import Lockstep


def test_trees_shrink_as_a_target_fills_and_the_output_ends():
    limits = [tree_limits(8, load, 23, 100) for load in (1, 2, 4, 5, 64)]
    sizes = [(own.cheap_nodes, own.max_nodes) for own in limits]
    assert sizes == [(7, 23), (3, 11), (1, 5), (0, 0), (0, 0)]
    assert (tree_limits(8, 1, 23, 3).max_depth, tree_limits(8, 1, 23, 1).max_nodes) == (2, 0)


def test_a_drafter_that_keeps_missing_rests_and_a_hit_brings_it_back():
    rest, turns = DrafterRest(), []
    while len(turns) < 200 or not turns[-1]:
        if turns and turns[-1]:
            rest.record(hit=False)
        turns.append(rest.take_turn())
    assert all(turns[:6])
    assert 5 <= sum(turns[100:200]) <= 7
    rest.record(hit=True)
    rest.record(hit=False)
    assert rest.take_turn()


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


async def test_one_that_the_target_has_set_aside_is_not_waited_for():
    lockstep = lockstep_of("a", "set aside")
    await asyncio.gather(lockstep.arrive("a"), lockstep.arrive("set aside"))
    lockstep.join("a")
    assert await settled(asyncio.create_task(lockstep.arrive("a")))
