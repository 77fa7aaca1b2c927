"""What a Redis client sees."""

import json
import re

import msgpack
import pytest

from specfleet_common.protocol.member import NUMERICS
from tests.support.fleet import Fleet, wait_until

BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"properties": {"x": "y"}}}}
ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def fleet(redis_url, roomy, tiny):
    flags = {"target.served_model_name": "ours", "orchestrator.max_running": 2, "result_ttl_s": 500}
    with Fleet(redis_url, roomy, **flags) as fleet:
        yield fleet.start(draft=tiny)


def add_bulk(fleet, **request):
    return fleet.redis.xadd(f"{fleet.namespace}:requests:batch", {"json": json.dumps(request)})


def started(fleet, **request):
    request_id = fleet.send(**request)
    wait_until(lambda: len(fleet.entries(request_id)) > 2)
    return request_id


def test_flat_fields_as_redis_cli_sends_them(fleet):
    fleet.add(id="demo", prompt="red green", max_tokens=16, ignore_eos="true", metadata="mine")
    result = fleet.result("demo")
    start = result.events[0]
    assert (start["model"], len(start["trace_id"])) == ("ours", 32)
    assert re.fullmatch(rf"[0-9a-f]{{16}}\.{NUMERICS}\.[0-9a-f]{{8}}", start["fingerprint"])
    assert int(start["prompt_tokens"]) == result["usage"]["prompt_tokens"]
    assert (len(result["token_ids"]), result["metadata"]) == (16, "mine")
    assert 400 < fleet.redis.ttl(f"{fleet.namespace}:results:demo") <= 500

    body = {"prompt": "red green", "max_tokens": 16, "ignore_eos": True, "seed": int(start["seed"])}
    again = fleet.result(fleet.add(msgpack=msgpack.packb(body)))
    assert again["token_ids"] == result["token_ids"]


def test_each_bad_entry_gets_its_own_error_while_a_neighbour_finishes(fleet):
    neighbour = {"prompt": "red", "seed": 5, "max_tokens": 60, "ignore_eos": True}
    expected, neighbour_id = fleet.generate(**neighbour)["token_ids"], fleet.send(**neighbour)
    refusals = [
        (fleet.send(prompt_token_ids=[10**9]), "invalid_request", "prompt_token_ids: the token id"),
        (fleet.add(msgpack=msgpack.packb(neighbour)[:-3]), "invalid_request", "msgpack: cannot"),
        (fleet.send(prompt="a", temperature=float("nan")), "invalid_request", "temperature: "),
        (fleet.send(id="typo", prompt="a", max_token=3), "invalid_request", "mean 'max_tokens'"),
        (fleet.add(id="no good", prompt="a"), "invalid_request", "id: should match"),
        (fleet.add(json='{"\\ud800": 1}'), "invalid_request", "surrogate"),
        (fleet.send(prompt="a", tool_choice="required"), "invalid_request", "tool_choice: needs"),
        (fleet.send(prompt="a", response_format=BAD_SCHEMA), "invalid_request", "properties/x"),
        (fleet.send(prompt="a", regex="a(b"), "invalid_request", "regex: "),
        (fleet.send(prompt="a", logit_bias={"300": 1}), "invalid_request", "logit_bias: the token"),
        (fleet.send(prompt="a", model="theirs"), "model_not_found", "model: "),
        (fleet.send(prompt_token_ids=[5] * 100_000), "too_large", "context of 100000"),
    ]
    for request_id, code, words in refusals:
        (event,) = fleet.result(request_id).events
        assert (event["type"], event["code"], event["retryable"]) == ("error", code, "false")
        assert words in event["message"]
    assert fleet.result(neighbour_id)["token_ids"] == expected


def test_a_repeated_id_is_not_generated_twice_and_another_body_is_refused(fleet):
    first = fleet.generate(id="once", prompt="red", max_tokens=4)
    fleet.add(id="once", prompt="red", max_tokens="4")
    clash = fleet.result(fleet.add(id="once", prompt="blue"))
    assert (clash["code"], "in use" in clash["message"]) == ("invalid_request", True)
    wait_until(lambda: fleet.redis.xlen(f"{fleet.namespace}:requests") == 0)
    assert fleet.result("once") == first


def test_cancel_ends_running_and_waiting_requests(fleet):
    running = [started(fleet, **ENDLESS), started(fleet, id="named", **ENDLESS)]
    waiting = fleet.send(**ENDLESS)  # only two run at once
    fleet.cancel(waiting)
    result = fleet.result(waiting)
    assert (result["finish_reason"], result["token_ids"]) == ("cancelled", [])
    for request_id in running:
        fleet.cancel(request_id)
        result = fleet.result(request_id)
        assert result["finish_reason"] == "cancelled"
        tokens = result["token_ids"]
        assert fleet.generate(**ENDLESS, max_tokens=len(tokens))["token_ids"] == tokens


def test_a_cancel_does_not_cover_a_later_request(fleet):
    fleet.cancel("later")
    fleet.generate(prompt="lets a millisecond pass", max_tokens=2)
    assert fleet.generate(id="later", **ENDLESS, max_tokens=3)["finish_reason"] == "length"


def test_finished_requests_leave_nothing_behind(fleet):
    fleet.generate(**ENDLESS, max_tokens=10)
    wait_until(
        lambda: all(
            m["load"] == 0 and m["free_kv_tokens"] == m["kv_tokens"] for m in fleet.members()
        )
    )
    assert fleet.redis.xlen(f"{fleet.namespace}:requests") == 0
    inboxes = fleet.redis.keys(f"{fleet.namespace}:inbox:*")
    wait_until(lambda: not any(map(fleet.redis.xlen, inboxes)))  # after an idle second


def test_the_fleet_key_describes_the_fleet(fleet):
    wait_until(lambda: fleet.fleet()["ready"] and not fleet.fleet()["backlog"])
    described = fleet.fleet()
    assert (described["protocol"], described["model"]) == (1, "ours")
    assert described["max_context"] == 100_000
    assert 0 < fleet.redis.ttl(f"{fleet.namespace}:fleet") <= 10


def test_a_request_times_out_running_waiting_or_before_it_is_read(fleet):
    running = [started(fleet, **ENDLESS), started(fleet, **ENDLESS)]
    (event,) = fleet.result(fleet.add(prompt="red", timeout_s="0.05")).events
    assert (event["code"], event["retryable"]) == ("timeout", "true")
    assert "timeout_s" in event["message"]
    for request_id in running:
        fleet.cancel(request_id)
        fleet.result(request_id)
    assert fleet.generate(**ENDLESS, timeout_s=0.3)["code"] == "timeout"
    with fleet.orchestrator.frozen():
        late = fleet.send(prompt="red", max_tokens=1, timeout_s=0.001)
        wait_until(lambda: fleet.redis.time()[0] * 1000 > int(late.partition("-")[0]) + 1)
    assert [event["type"] for event in fleet.result(late).events] == ["error"]
    assert fleet.generate(prompt="red", max_tokens=1, timeout_s=1000)["type"] == "done"


def test_reply_to_gets_one_copy_of_each_last_event(fleet):
    request = {"id": "copied", "prompt": "red", "max_tokens": 3, "reply_to": "box", "metadata": "m"}
    ids = [fleet.send(**request), fleet.send(prompt="a", max_tokenz=1, reply_to="box")]
    fleet.send(**request)
    ids.append(fleet.add(id="copied", prompt="another body", reply_to="box"))
    expected = {name: fleet.result(name).events[-1] | {"id": name} for name in ids}
    wait_until(lambda: fleet.redis.xlen(f"{fleet.namespace}:requests") == 0)
    replies = [reply for _, reply in fleet.redis.xrange(f"{fleet.namespace}:replies:box")]
    assert (len(replies), {reply["id"]: reply for reply in replies}) == (3, expected)


def test_bulk_requests_get_the_spare_slots_and_never_hold_interactive_ones_up(fleet):
    interactive = started(fleet, **ENDLESS)
    for name in ("bulk-0", "bulk-1", "bulk-2", "bulk-3"):
        add_bulk(fleet, id=name, **ENDLESS)
    nameless = add_bulk(fleet, prompt="red")
    assert fleet.result(f"batch:{nameless}")["message"] == "id: is required in the bulk lane"
    fleet.cancel("bulk-3")
    wait_until(lambda: len(fleet.entries("bulk-0")) > 2)
    assert fleet.result("bulk-3")["token_ids"] == fleet.entries("bulk-1") == []

    fleet.cancel(interactive)
    wait_until(lambda: fleet.entries("bulk-1"))
    assert fleet.generate(**ENDLESS, max_tokens=2)["finish_reason"] == "length"
    assert "in use" in fleet.result(fleet.add(id="bulk-2", prompt="the other lane"))["message"]
    assert fleet.entries("bulk-2") == []
    for name in ("bulk-0", "bulk-1", "bulk-2"):
        fleet.cancel(name)
        assert fleet.result(name)["finish_reason"] == "cancelled"


def test_past_the_backlog_limit_only_new_interactive_requests_are_refused(redis_url, tiny):
    request = {"prompt": "red", "max_tokens": 1}
    with Fleet(redis_url, tiny, **{"orchestrator.max_backlog": 3}) as fleet:
        kept = [fleet.send(id=f"kept-{n}", **request) for n in range(3)]
        fleet.send(id="kept-0", **request)
        refused = [fleet.send(**request) for _ in range(20)]
        cancelled, late = fleet.send(**request), fleet.send(**request, timeout_s=1e-6)
        fleet.cancel(cancelled)
        for n in range(5):
            add_bulk(fleet, id=f"bulk-{n}", **request)
        fleet.add_orchestrator()
        for request_id in refused:
            (event,) = fleet.result(request_id).events
            assert (event["code"], event["retryable"]) == ("overloaded", "true")
        assert fleet.result(cancelled)["finish_reason"] == "cancelled"
        assert fleet.result(late)["code"] == "timeout"
        wait_until(lambda: (fleet.fleet()["backlog"], fleet.fleet()["batch_backlog"]) == (3, 5))
        fleet.add_worker("target")
        for request_id in [*kept, *(f"bulk-{n}" for n in range(5))]:
            assert fleet.result(request_id)["type"] == "done"
