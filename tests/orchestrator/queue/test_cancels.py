import uuid

from specfleet_common.redis.connection import connect
from specfleet_common.settings import client_settings
from specfleet_orchestrator.queue.cancels import Cancels


async def test_a_cancel_is_read_though_a_new_primary_gives_it_an_id_already_passed(any_redis):
    seen = []
    async with connect(client_settings(redis_url=any_redis, namespace=uuid.uuid4().hex)) as streams:
        cancels = Cancels(streams, seen.append)
        for name, entry_id in (("on the old", "9-0"), ("on the new", "8-0")):
            await streams.redis.delete(streams.keys.cancel)
            await streams.redis.xadd(streams.keys.cancel, {"id": name}, entry_id)
            await cancels.catch_up()
            streams.primary.num_breaks += 1
    assert seen == ["on the old", "on the new"]
