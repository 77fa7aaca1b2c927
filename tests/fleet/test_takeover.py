"""Orchestrators that die, freeze and stop."""

import asyncio
import json
from contextlib import ExitStack

import pytest

from specfleet_orchestrator.queue.leases import MAX_OWNER_DEATHS, Leases
from specfleet_orchestrator.queue.result_log import ResultLog
from specfleet_orchestrator.routing.exchange import Exchange
from tests.support.fleet import Fleet, scores, wait_until
from tests.support.grammars import as_format
from tests.support.scoring import assert_prompt_logprobs, prompt_of

FLAGS = {"orchestrator.lease_s": 0.4, "drain_s": 0}
ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}
WORD = {"type": "string", "pattern": "^[a-z]{8}$"}
NAMES = ["the quick", "brown fox", "lazy dog"]
RECORD = {"type": "object", "properties": dict.fromkeys(NAMES, WORD), "required": NAMES}


@pytest.fixture(scope="module")
def fleet(any_redis, roomy):
    """Workers alone."""
    with Fleet(any_redis, roomy, **FLAGS) as fleet:
        fleet.add_worker("target")
        fleet.add_worker("draft", **{"draft.model_name": roomy})
        yield fleet


@pytest.fixture
def start(fleet):
    """Adds an orchestrator for one test."""
    with ExitStack() as stack:

        def start():
            running = fleet.add_orchestrator()
            stack.callback(running.stop)
            return running

        yield start


@pytest.fixture
def die_at(start, monkeypatch):
    """Runs an orchestrator up to a chosen event. It does not write that, or anything after."""
    dead, rules = set(), []
    append = ResultLog.append

    async def stop_if_dead(owner):
        if owner in dead:
            await asyncio.Event().wait()

    async def mortal_append(results, event):
        if rules and rules[0](results, event):
            await results.flush()
            dead.add(results._owner)
        await stop_if_dead(results._owner)
        await append(results, event)

    def mortal(method):
        async def call(leases, *arguments, **options):
            await stop_if_dead(leases._owner)
            return await method(leases, *arguments, **options)

        return call

    def die_at(rule):
        num_dead = len(dead)
        rules.append(rule)
        doomed = start()
        wait_until(lambda: len(dead) > num_dead)
        with monkeypatch.context() as patch:
            patch.setattr("specfleet_orchestrator.service._HAND_OVER_S", 0)
            doomed.stop()
        rules.clear()

    monkeypatch.setattr(ResultLog, "append", mortal_append)
    for name in ("_run", "take_over"):
        monkeypatch.setattr(Leases, name, mortal(getattr(Leases, name)))
    return die_at


def goes_on(fleet, request_id):
    before = len(fleet.entries(request_id))
    wait_until(lambda: len(fleet.entries(request_id)) > before + 3)


def ends_as_a_calm_run_would(fleet, request_id):
    fleet.cancel(request_id)
    tokens = fleet.result(request_id)["token_ids"]
    assert fleet.generate(**ENDLESS, max_tokens=len(tokens))["token_ids"] == tokens


def test_a_grammar_its_counters_seed_and_trace_outlive_three_owners(fleet, start, die_at):
    request = {"prompt": "red", "response_format": as_format(RECORD), "speculation": "off"}
    request |= {"logprobs": True, "top_logprobs": 2}
    request_id = fleet.send(**request)
    for length in (2, 5, 9):
        die_at(lambda results, _, length=length: len(results.events) == length)
    start()
    result = fleet.result(request_id)
    calm = fleet.generate(**request, seed=int(result.events[0]["seed"]))
    assert list(json.loads(result["text"])) == NAMES
    assert (result["token_ids"], result.pieces) == (calm["token_ids"], calm.pieces)
    for own, other in zip(result["logprobs"], calm["logprobs"], strict=True):
        assert scores(own) == pytest.approx(scores(other), abs=1e-4)
    for name in ("target_passes", "forced_tokens", "jumps", "skips"):
        assert result["stats"][name] == calm["stats"][name]

    def traces():
        spans = fleet.spans.get_finished_spans()
        ours = [s for s in spans if s.attributes.get("specfleet.request") == request_id]
        return {f"{span.context.trace_id:032x}" for span in ours}

    assert wait_until(traces) == {result.events[0]["trace_id"]}


@pytest.mark.parametrize(("stop", "text"), [("green blue!", "red green blue"), ("green b", "red ")])
def test_text_that_was_held_back_for_a_stop_string_is_kept(fleet, start, die_at, stop, text):
    request = {"prompt": "a", "regex": "red green blue", "jump_forward": "off"}
    request_id = fleet.send(**request, speculation="off", stop=stop)
    die_at(lambda results, _: "".join(e.get("text", "") for e in results.events) == "red ")
    start()
    assert fleet.result(request_id)["text"] == text


@pytest.mark.parametrize("max_tokens", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_each_token_of_a_prompt_is_scored_once(fleet, start, die_at, roomy, max_tokens):
    tokens = prompt_of(200, seed=max_tokens)
    request = {"prompt_token_ids": tokens, "temperature": 0, "ignore_eos": True}
    request_id = fleet.send(**request, prompt_logprobs=20, max_tokens=max_tokens)
    die_at(lambda results, _: len(results.events) == 3)
    die_at(lambda _, event: event.type == "done" or event.token_ids)
    start()
    result = fleet.result(request_id)
    assert_prompt_logprobs(roomy, tokens, result["prompt_logprobs"], 20)
    calm = fleet.generate(**request, max_tokens=3)["token_ids"]
    assert (result["finish_reason"], result["token_ids"]) == ("length", calm[:max_tokens])


def test_a_death_at_the_last_event_gives_one_reply(fleet, start, die_at):
    request_id = fleet.send(**ENDLESS, max_tokens=5, reply_to="last")
    die_at(lambda _, event: event.type == "done")
    assert not fleet.redis.exists(f"{fleet.namespace}:replies:last")
    start()
    result = fleet.result(request_id)
    ((_, reply),) = fleet.redis.xrange(f"{fleet.namespace}:replies:last")
    assert reply == result.events[-1] | {"id": request_id}
    assert (len(result["token_ids"]), result["finish_reason"]) == (5, "length")


def test_a_cancel_and_a_deadline_reach_requests_that_have_no_owner(fleet, start, die_at):
    cancelled, late = fleet.send(**ENDLESS), fleet.send(**ENDLESS, timeout_s=1)
    die_at(lambda results, _: results.id == cancelled and len(results.events) > 3)
    num_events = len(fleet.entries(cancelled))
    fleet.cancel(cancelled)
    start()
    assert len(fleet.result(cancelled).events) == num_events + 1
    assert (fleet.result(cancelled)["finish_reason"], fleet.result(late)["code"]) == (
        "cancelled",
        "timeout",
    )


def test_a_frozen_owner_that_wakes_after_the_result_expired_writes_nothing(fleet, start):
    stale = start()
    request_id = fleet.send(**ENDLESS, reply_to="woke")
    key = f"{fleet.namespace}:results:{request_id}"
    goes_on(fleet, request_id)
    with stale.frozen():
        successor = start()
        goes_on(fleet, request_id)
        ends_as_a_calm_run_would(fleet, request_id)
        successor.stop()
        fleet.redis.pexpire(key, 1)
        wait_until(lambda: not fleet.redis.exists(key))
    assert fleet.generate(**ENDLESS, max_tokens=30)["type"] == "done"  # it is awake, and serves
    stale.stop()
    assert not fleet.redis.exists(key)
    assert fleet.redis.xlen(f"{fleet.namespace}:replies:woke") == 1


@pytest.mark.slow
def test_a_request_that_kills_orchestrators_ends_and_its_neighbours_do_not(fleet, start, die_at):
    with_it = [fleet.send(**ENDLESS)]
    killer = fleet.send(**ENDLESS)
    with_it.append(fleet.send(**ENDLESS))
    for _ in range(MAX_OWNER_DEATHS):
        die_at(lambda results, event: results.id == killer and event.type == "tokens")
    start()
    result = fleet.result(killer)
    assert (result["code"], "orchestrators died" in result["message"]) == ("internal", True)
    for request_id in with_it:
        goes_on(fleet, request_id)
        ends_as_a_calm_run_would(fleet, request_id)


@pytest.mark.parametrize("how", ["deleted", "added"])
def test_events_that_someone_changed_end_a_takeover_in_an_error(fleet, start, die_at, how):
    key = f"{fleet.namespace}:results:{fleet.send(id=how, **ENDLESS)}"
    die_at(lambda results, _: len(results.events) == 3)
    if how == "deleted":
        fleet.redis.xdel(key, "1-0")
    else:
        fleet.redis.xadd(key, {"note": "mine"})
    start()
    wait_until(lambda: fleet.redis.ttl(key) > 0)
    assert fleet.entries(how)[-1][1]["code"] == "unavailable"


def test_replies_from_an_owners_earlier_run_of_a_request_are_not_believed(
    fleet, start, monkeypatch
):
    """As when Redis comes back with an entry that had ended, and with messages that were read."""
    replies, deliver = [], Exchange._deliver

    def deliver_old_ones_first(exchange, reply):
        for old in [old for old in replies if old.round == reply.round]:
            deliver(exchange, old)
        replies.append(reply)
        deliver(exchange, reply)

    start()
    with monkeypatch.context() as patch:
        patch.setattr(Exchange, "_deliver", deliver_old_ones_first)
        request_id = fleet.send(**ENDLESS, speculation="off")
        goes_on(fleet, request_id)
        lane = f"{fleet.namespace}:requests"
        fleet.redis.xclaim(lane, "orchestrators", "nobody", 0, [request_id], justid=True)
        goes_on(fleet, request_id)
    ends_as_a_calm_run_would(fleet, request_id)


def test_one_that_stops_hands_over_without_waiting_for_a_lease(redis_url, roomy):
    flags = FLAGS | {"orchestrator.lease_s": 3600, "orchestrator.max_running": 1, "drain_s": 3600}
    with Fleet(redis_url, roomy, **flags | {"orchestrator.max_backlog": 2}) as fleet:
        running, waiting = fleet.start().send(**ENDLESS), fleet.send(**ENDLESS, max_tokens=2)
        goes_on(fleet, running)
        fleet.add_orchestrator()
        fleet.orchestrator.stop()
        goes_on(fleet, running)
        fleet.cancel(running)
        # Nothing new is sent: on fakeredis, the stopped one's blocked read could still take it.
        assert fleet.result(waiting)["token_ids"] == fleet.result(running)["token_ids"][:2]


def test_the_last_one_drains_what_runs_and_leaves_the_rest_queued(any_redis, roomy):
    flags = FLAGS | {"orchestrator.max_running": 1, "drain_s": 3600}
    with Fleet(any_redis, roomy, **flags) as fleet:
        running, waiting = fleet.start().send(**ENDLESS), fleet.send(**ENDLESS, max_tokens=2)
        goes_on(fleet, running)
        fleet.orchestrator.cancel()
        wait_until(lambda: not fleet.fleet()["ready"])
        goes_on(fleet, running)
        fleet.cancel(running)
        wait_until(lambda: not fleet.orchestrator.thread.is_alive())
        assert fleet.result(running)["finish_reason"] == "cancelled"
        assert (fleet.entries(waiting), fleet.fleet()) == ([], {})
        fleet.add_orchestrator()
        assert fleet.result(waiting)["finish_reason"] == "length"


def test_a_request_does_not_go_on_with_other_weights(any_redis, roomy):
    with Fleet(any_redis, roomy, **FLAGS) as fleet:
        request_id = fleet.start().send(**ENDLESS)
        goes_on(fleet, request_id)
        fleet.orchestrator.stop()
        fleet.target.stop()
        fleet.add_worker("target", **{"target.dtype": "bfloat16"})
        fleet.add_orchestrator()
        result = fleet.result(request_id)
        assert (result["code"], "weights" in result["message"]) == ("unavailable", True)


@pytest.mark.slow
def test_a_prediction_keeps_its_place_and_the_counts_by_source_go_on(fleet, start, die_at):
    request = {"prompt": "red", "seed": 1, "regex": "[a-z]{400}"}
    first = start()
    text = fleet.generate(**request, speculation="off")["text"]
    request["prediction"] = f"{text[:50]}0123{text[60:150]}{text[170:]}"
    calm = fleet.generate(**request)
    first.stop()
    request_id = fleet.send(**request)
    die_at(lambda results, _: sum(len(event.get("text", "")) for event in results.events) > 80)
    num_earlier = len(fleet.entries(request_id))
    start()
    result = fleet.result(request_id)
    assert (result["token_ids"], result["usage"]) == (calm["token_ids"], calm["usage"])
    by_source = result["stats"]["accepted_by"]
    assert sum(by_source.values()) == result["stats"]["accepted_tokens"]
    checkpoints = [json.loads(event["checkpoint"]) for event in result.events[:num_earlier]]
    earlier = [one["accepted_by"] for one in checkpoints if "accepted_by" in one][-1]
    assert by_source["prediction"] > earlier["prediction"] > 0
