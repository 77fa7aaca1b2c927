"""One caller's requests beside another's. Order is asserted, never time."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from chaos import hostile
from tests.support.fleet import PATIENCE_S, Fleet, wait_until
from tests.support.gateway import gateway

ENDLESS = {"prompt": "red", "ignore_eos": True}
SHORT = {"prompt_token_ids": list(range(100, 184)), "max_tokens": 4, "ignore_eos": True, "seed": 1}
KV_GB_PER_TOKEN = 512 / 1e9


@pytest.fixture(scope="module")
def fleet(any_redis, roomy):
    with Fleet(any_redis, roomy, steady_costs=True, **{"orchestrator.max_running": 8}) as fleet:
        yield fleet.start()


def add_all(fleet, requests, stream="requests"):
    with fleet.redis.pipeline() as together:
        for request in requests:
            together.xadd(f"{fleet.namespace}:{stream}", {"json": json.dumps(request)})
        together.execute()
    return [request["id"] for request in requests]


def cancel_all(fleet, ids):
    """Gives the finish reasons."""
    for request_id in ids:
        fleet.cancel(request_id)
    return {fleet.result(request_id)["finish_reason"] for request_id in ids}


def test_a_short_prompt_overtakes_a_long_one(fleet):
    alone = fleet.generate(**SHORT)["token_ids"]
    long = fleet.send(prompt_token_ids=[7, 8, 9] * 20_000, max_tokens=1)
    wait_until(lambda: fleet.entries(long))
    assert fleet.generate(**SHORT, cache_salt="afresh")["token_ids"] == alone
    assert cancel_all(fleet, [long]) == {"cancelled"}


def test_a_call_with_many_choices_makes_way_for_another_caller(any_redis, fleet):
    many = ENDLESS | {"n": 64, "max_tokens": 80_000}
    stream = f"{fleet.namespace}:requests"
    with gateway(any_redis, fleet.namespace) as url, ThreadPoolExecutor(1) as thread:
        post = partial(httpx.post, f"{url}/v1/completions", timeout=PATIENCE_S)
        greedy = thread.submit(post, json=many)
        wait_until(lambda: fleet.redis.xlen(stream) == 64)
        ids = [json.loads(fields["json"])["id"] for _, fields in fleet.redis.xrange(stream)]
        wait_until(lambda: len(fleet.entries(ids[7])) > 1)
        other = {"prompt": "blue", "max_tokens": 80_000, "stop": list("aeiou "), "seed": 1}
        assert post(json=other | {"priority": 3}).json()["choices"][0]["finish_reason"] == "stop"
        assert cancel_all(fleet, ids) == {"cancelled"}
        assert greedy.result().status_code == 200


def test_a_tenant_with_many_requests_makes_way_for_another(fleet):
    ids = add_all(fleet, [ENDLESS | {"id": f"greedy-{n}", "tenant": "greedy"} for n in range(20)])
    wait_until(lambda: len(fleet.entries(ids[7])) > 1)
    other = fleet.send(**ENDLESS, tenant="other")
    wait_until(lambda: len(fleet.entries(other)) > 2)
    assert sum(bool(fleet.entries(request_id)) for request_id in ids) == 8
    assert cancel_all(fleet, [*ids, other]) == {"cancelled"}


def test_priority_orders_a_tenants_waiting_requests(any_redis, roomy):
    with Fleet(any_redis, roomy, **{"orchestrator.max_running": 1}) as fleet:
        first = fleet.start().send(**ENDLESS)
        wait_until(lambda: fleet.entries(first))
        waiting = {"prompt": "red", "max_tokens": 1, "reply_to": "box"}
        for priority in (2, -1, 0):
            fleet.add(**waiting, priority=priority, metadata=f"at {priority}")
        # Its wait ends after those before it have begun theirs.
        assert fleet.generate(prompt="red", timeout_s=0.2)["code"] == "timeout"
        fleet.cancel(first)
        wait_until(lambda: fleet.redis.xlen(f"{fleet.namespace}:replies:box") == 3)
        replies = fleet.redis.xrange(f"{fleet.namespace}:replies:box")
        assert [reply["metadata"] for _, reply in replies] == ["at -1", "at 0", "at 2"]


def test_bulk_requests_go_on_while_interactive_ones_hold_every_slot(fleet):
    ids = add_all(fleet, [ENDLESS | {"id": f"talk-{n}"} for n in range(12)])
    lines = [SHORT | {"id": f"line-{n}", "cache_salt": str(n)} for n in range(3)]
    for line in add_all(fleet, lines, "requests:batch"):
        assert fleet.result(line)["finish_reason"] == "length"
    assert cancel_all(fleet, ids) == {"cancelled"}


@pytest.mark.slow
def test_a_caller_that_holds_the_whole_cache_makes_way_and_gets_the_same_tokens(any_redis, roomy):
    flags = {"target.kv_cache_gb": 2049 * KV_GB_PER_TOKEN}
    with Fleet(any_redis, roomy, steady_costs=True, **flags) as fleet:
        fleet.start()
        requests = [
            {"prompt_token_ids": [n] * 1500, "max_tokens": 500, "ignore_eos": True, "seed": n}
            for n in (10, 11)
        ]
        short = SHORT | {"prompt_token_ids": [5] * 500, "max_tokens": 8}
        alone = [fleet.generate(**request)["token_ids"] for request in (*requests, short)]
        ids = [fleet.send(**request, cache_salt="again", reply_to="box") for request in requests]
        wait_until(lambda: len(fleet.entries(ids[0])) > 60)
        ids.append(fleet.send(**short, cache_salt="again", reply_to="box"))
        assert [fleet.result(request_id)["token_ids"] for request_id in ids] == alone
        replies = fleet.redis.xrange(f"{fleet.namespace}:replies:box")
        assert replies[0][1]["id"] == ids[2]


@pytest.mark.slow
@pytest.mark.parametrize("is_behind_long_ones", [False, True])
def test_the_backlog_limit_holds_under_a_burst(real_redis, roomy, is_behind_long_ones):
    with Fleet(real_redis, roomy, **{"orchestrator.max_backlog": 256}) as fleet:
        fleet.start()
        burst = hostile.burst(hostile.Model(100_000, 300)).requests()[:600]
        if is_behind_long_ones:
            burst = [request | ENDLESS | {"max_tokens": 90_000} for request in burst]
        ids = add_all(fleet, burst)
        assert fleet.generate(**SHORT, tenant="other")["type"] == "done"
        for request_id in ids[256:]:
            assert fleet.result(request_id)["code"] == "overloaded"
        # The other tenant may have taken the place of the last.
        if is_behind_long_ones:
            assert cancel_all(fleet, ids[:255]) == {"cancelled"}
        else:
            assert {fleet.result(request_id)["type"] for request_id in ids[:255]} == {"done"}
