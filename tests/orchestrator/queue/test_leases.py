import uuid

from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from specfleet_orchestrator.queue.intake import Intake
from specfleet_orchestrator.queue.leases import Lease, Leases


async def test_a_hand_over_outlives_a_connection_that_was_cut_while_idle(real_redis):
    settings = load_settings({"redis_url": real_redis, "namespace": uuid.uuid4().hex})
    async with connect(settings) as streams, Intake.open(streams, "old") as intake:
        await streams.create_group(streams.keys.requests)
        await streams.redis.xadd(streams.keys.requests, {"prompt": "p"})
        (entry,) = await intake.read(Lane.INTERACTIVE)
        await streams.redis.client_kill_filter(_id=await streams.quick.run("CLIENT", "ID"))
        await Leases(streams, "old", 3600).hand_over(Lane.INTERACTIVE, [])
        taken = await Leases(streams, "new", 3600).take_over(Lane.INTERACTIVE, [], expired=False)
    assert taken == [Lease(EntryKey(Lane.INTERACTIVE, entry.id), is_takeover=True, deaths=0)]
