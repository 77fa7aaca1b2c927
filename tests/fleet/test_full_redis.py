"""A Redis at `maxmemory` refuses new requests, and lets the fleet end those that it holds."""

import httpx
import pytest
from redis.exceptions import OutOfMemoryError

from chaos.servers import Server
from specfleet import Client, FleetError
from tests.support.fleet import Fleet, wait_until
from tests.support.gateway import gateway

pytestmark = pytest.mark.usefixtures("real_redis")

ASK = {"prompt": "red", "ignore_eos": True, "max_tokens": 2}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, roomy):
    server = Server(tmp_path_factory.mktemp("redis"), ['save ""'])
    try:
        server.start()
        with Fleet(server.url, roomy) as fleet:
            fleet.url = server.url
            yield fleet.start()
    finally:
        server.kill()


@pytest.fixture(autouse=True)
def _make_room_again(fleet):
    yield
    fleet.redis.config_set("maxmemory", 0)


def test_a_queue_that_filled_redis_drains(fleet):
    ids = []
    with fleet.target.frozen():
        fleet.redis.config_set("maxmemory", fleet.redis.info()["used_memory"] + 2**20)
        with pytest.raises(OutOfMemoryError):  # noqa: PT012
            while len(ids) < 1000:
                ids.append(fleet.send(**ASK, cache_salt="s", metadata="x" * 30_000))
    assert ids
    assert {fleet.result(one)["finish_reason"] for one in ids} == {"length"}
    assert fleet.redis.xlen(f"{fleet.namespace}:requests") == 0


def test_members_stay_and_new_ones_join(fleet):
    def records():
        names = [f"member:{member['name']}" for member in fleet.members()]
        return {f"{fleet.namespace}:{name}" for name in (*names, "fleet")}

    fleet.redis.config_set("maxmemory", 1)
    fleet.redis.delete(*(before := records()))
    wait_until(lambda: records() == before and fleet.fleet())
    fleet.add_orchestrator().stop()


def test_a_cancel_works_and_a_new_request_is_refused_by_name(fleet):
    with (
        Client(fleet.url, namespace=fleet.namespace) as client,
        gateway(fleet.url, fleet.namespace) as url,
        client.stream(prompt="red", ignore_eos=True) as stream,
    ):
        next(stream)
        fleet.redis.config_set("maxmemory", 1)
        with pytest.raises(FleetError, match="Redis is full") as caught:
            client.generate(**ASK)
        assert (caught.value.code, caught.value.retryable) == ("overloaded", True)
        reply = httpx.post(f"{url}/v1/completions", json=ASK, timeout=60)
        assert (reply.status_code, reply.json()["error"]["code"]) == (429, "overloaded")
        client.cancel(stream.id)
        assert stream.result().finish_reason == "cancelled"
    # A refusal leaves nothing behind, or a rush of them would keep Redis full.
    assert {entry["id"] for _, entry in fleet.redis.xrange(f"{fleet.namespace}:cancel")} <= {
        stream.id
    }
