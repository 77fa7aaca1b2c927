import asyncio

from specfleet_orchestrator.routing.lockstep import Lockstep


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


async def test_requests_that_do_not_wait_between_rounds_stay_together():
    lockstep, order = lockstep_of("a", "b"), []
    await asyncio.gather(lockstep.arrive("a"), lockstep.arrive("b"))

    async def next_round(request):
        lockstep.join(request)
        order.append("answered")
        await lockstep.arrive(request)
        order.append("sent")

    await asyncio.gather(next_round("a"), next_round("b"))
    assert order == ["answered", "answered", "sent", "sent"]


async def test_jobs_that_a_full_pass_left_over_are_not_waited_for():
    lockstep = lockstep_of("a", "left over")
    await asyncio.gather(lockstep.arrive("a"), lockstep.arrive("left over"))
    lockstep.join("new", left_jobs=True)
    assert await settled(asyncio.create_task(lockstep.arrive("new")))


async def test_a_request_that_is_slow_to_send_its_jobs_is_awaited_again_once_it_is_quick():
    now = 0.0
    lockstep = Lockstep(1000, lambda: now)
    lockstep.join("slow")
    now = 0.5
    await lockstep.arrive("slow")
    lockstep.join("slow")
    lockstep.join("quick")
    assert await settled(asyncio.create_task(lockstep.arrive("quick")))
    await lockstep.arrive("slow")
    lockstep.join("slow")
    lockstep.join("quick")
    assert not await settled(waiting := asyncio.create_task(lockstep.arrive("quick")))
    await lockstep.arrive("slow")
    assert await settled(waiting)
