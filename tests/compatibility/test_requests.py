"""Requests and results that a release left in Redis when its orchestrator was killed."""

import json

import pytest

from specfleet import Client, FleetError
from tests.compatibility.checks import assert_ends_as_released, assert_holds, tokens_in
from tests.compatibility.releases import MODEL
from tests.compatibility.snapshot import as_bytes, events_in
from tests.support.fleet import wait_until


@pytest.fixture(scope="module")
def keys(release):
    return release.read("requests/redis.json")


@pytest.fixture(scope="module")
def answers(release):
    return release.read("requests/answers.json")


@pytest.fixture(scope="module")
def fleet(fleet_on, keys):
    with fleet_on(keys) as fleet:
        yield fleet.start(str(MODEL))


@pytest.mark.parametrize("name", ["greedy", "sampled", "penalised", "schema", "tool", "bulk"])
def test_a_half_finished_request_ends_as_the_release_would_have_ended_it(
    fleet, keys, answers, name
):
    earlier = events_in(keys, answers[name]["id"])
    assert 0 < len(tokens_in(earlier)) < len(json.loads(answers[name]["last"]["token_ids"]))
    assert_ends_as_released(fleet, answers[name], earlier)


@pytest.mark.parametrize("name", ["queued", "queued-bulk"])
def test_a_queued_request_gets_the_seed_and_answer_that_the_release_gave_it(fleet, answers, name):
    assert_ends_as_released(fleet, answers[name], [])


def test_counters_and_the_trace_go_on_from_the_releases(fleet, keys, answers):
    def traces():
        spans = fleet.spans.get_finished_spans()
        ours = [span for span in spans if span.attributes.get("specfleet.request") == "schema"]
        return {f"{span.context.trace_id:032x}" for span in ours}

    stats, released = (
        fleet.result("schema")["stats"],
        json.loads(answers["schema"]["last"]["stats"]),
    )
    assert stats["opening_tokens"] == released["opening_tokens"] > 0
    assert wait_until(traces) == {events_in(keys, "schema")[0]["trace_id"]}


def test_each_reply_comes_once_and_no_entry_or_claim_is_left(fleet, answers):
    for answer in answers.values():
        fleet.result(answer["id"])
    replies = fleet.redis.xrange(f"{fleet.namespace}:replies:mine")
    expected = [fleet.result(name).events[-1] | {"id": name} for name in ("finished-bulk", "bulk")]
    assert [reply for _, reply in replies] == expected
    for lane in ("requests", "requests:batch"):
        assert fleet.redis.xlen(f"{fleet.namespace}:{lane}") == 0
    assert not fleet.redis.exists(f"{fleet.namespace}:claims")


@pytest.mark.parametrize("name", ["finished", "finished-bulk", "finished-schema", "tool"])
def test_the_client_reads_a_result_from_its_first_piece(real_redis, fleet, keys, answers, name):
    start, last = events_in(keys, name)[0], answers[name]["last"]
    with Client(real_redis, namespace=fleet.namespace) as client, client.resume(name) as stream:
        tokens = [token for piece in stream for token in piece.token_ids]
        result = stream.result()
    assert tokens == result.token_ids == json.loads(last["token_ids"])
    assert (result.text, result.finish_reason) == (last["text"], last["finish_reason"])
    assert (result.seed, result.trace_id) == (int(start["seed"]), start["trace_id"])
    assert (result.logprobs or []) == json.loads(last.get("logprobs", "[]"))
    assert (result.tool_calls or []) == json.loads(last.get("tool_calls", "[]"))


def test_the_client_reads_an_error(real_redis, fleet, answers):
    with Client(real_redis, namespace=fleet.namespace) as client:
        with pytest.raises(FleetError) as raised:
            client.resume("refused").result()
        error, last = raised.value, answers["refused"]["last"]
    assert (error.code, error.retryable) == (last["code"], False)
    assert error.message == last["message"]


@pytest.mark.parametrize(
    "name", ["finished", "finished-bulk", "finished-schema", "refused", "greedy", "tool"]
)
def test_the_same_id_and_body_get_the_kept_result(fleet, answers, name):
    def send(fields):
        entry_id = fleet.redis.xadd(lane, fields)
        wait_until(lambda: fleet.redis.xlen(lane) == 0)
        return f"batch:{entry_id}" if lane.endswith(":batch") else entry_id

    lane, kept = f"{fleet.namespace}:{answers[name]['lane']}", fleet.result(name).events
    assert fleet.entries(send(as_bytes(answers[name]["fields"]))) == []
    assert "in use" in fleet.result(send({"id": name, "prompt": "another"}))["message"]
    assert fleet.result(name).events == kept


@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_worker_names_the_model_as_the_release_did(release, fleet, role):
    released = release.read("members.json")[role]
    (today,) = [member for member in fleet.members() if member["role"] == role]
    del released["model"]["name"]  # here it is loaded from a folder
    assert_holds(today, {name: released[name] for name in ("fingerprint", "model", "version")})
