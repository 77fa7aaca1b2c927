"""What a Redis client sees."""

import json

import msgpack
import pytest

from tests.support.fleet import Fleet, wait_until

BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"properties": {"x": "y"}}}}
ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def fleet(redis_url, roomy, tiny):
    flags = {"target.served_model_name": "ours", "orchestrator.max_running": 2, "result_ttl_s": 500}
    with Fleet(redis_url, roomy, **flags) as fleet:
        yield fleet.start(draft=tiny)


def started(fleet, **request):
    request_id = fleet.send(**request)
    wait_until(lambda: len(fleet.entries(request_id)) > 2)
    return request_id


def test_flat_fields_as_redis_cli_sends_them(fleet):
    fleet.add(id="demo", prompt="red green", max_tokens=16, ignore_eos="true", metadata="mine")
    result = fleet.result("demo")
    start = result.events[0]
    assert (start["model"], len(start["trace_id"]), len(start["fingerprint"])) == ("ours", 32, 16)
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
        (fleet.send(prompt="a", tools=[]), "invalid_request", "tools: unsupported"),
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
    assert not any(fleet.redis.xlen(key) for key in fleet.redis.keys(f"{fleet.namespace}:inbox:*"))


def test_the_fleet_key_describes_the_fleet(fleet):
    wait_until(lambda: fleet.fleet()["ready"] and not fleet.fleet()["backlog"])
    described = fleet.fleet()
    assert (described["protocol"], described["model"]) == (1, "ours")
    assert described["max_context"] == 100_000
    assert 0 < fleet.redis.ttl(f"{fleet.namespace}:fleet") <= 10


def test_one_trace_joins_the_caller_and_all_three_roles(fleet):
    trace_id, caller = "ab" * 16, "cd" * 8
    result = fleet.generate(**ENDLESS, max_tokens=8, traceparent=f"00-{trace_id}-{caller}-01")
    assert result.events[0]["trace_id"] == trace_id

    def ours():
        return [
            s for s in fleet.spans.get_finished_spans() if s.context.trace_id == int(trace_id, 16)
        ]

    wait_until(lambda: any(span.name == "request" for span in ours()))
    names = {span.context.span_id: span.name for span in ours()} | {int(caller, 16): "caller"}
    assert {(names[span.parent.span_id], span.name) for span in ours()} == {
        ("caller", "request"),
        ("request", "draft"),
        ("request", "verify"),
        ("draft", "draft job"),
        ("verify", "target job"),
    }
    assert "red" not in json.dumps([dict(span.attributes) for span in ours()])
