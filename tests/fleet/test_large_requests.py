"""Very large requests, through a whole fleet and its gateway."""

import json
import time
from contextlib import suppress

import httpx
import psutil
import pytest

from specfleet_common.sandbox.sized import SMALL_BYTES
from specfleet_orchestrator import active_requests
from specfleet_orchestrator.queue import held_scores
from specfleet_orchestrator.queue.intake import Intake
from tests.support import models
from tests.support.admission import HI, history, with_arguments
from tests.support.fleet import PATIENCE_S, Fleet, wait_until
from tests.support.gateway import gateway
from tests.support.tools import tool

pytestmark = pytest.mark.slow

PADDING = {"metadata": "x" * SMALL_BYTES}  # which makes a request large, and changes nothing
# With a variable that only the test gives, the template runs for hours.
STALLING = (
    "{% if stall %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}" + models.TEMPLATE
)
STALLED = {"messages": [HI], "chat_template_kwargs": {"stall": True}} | PADDING
SHORT = {"messages": [HI], "max_tokens": 4, "seed": 1}


@pytest.fixture(scope="module")
def fleet(any_redis, roomy):
    with Fleet(any_redis, roomy, **{"target.chat_template": STALLING}) as fleet:
        fleet.start()
        with gateway(any_redis, fleet.namespace) as url:
            fleet.url = url
            wait_until(lambda: fleet.fleet().get("ready"))
            yield fleet


def post(fleet, body, route="chat/completions"):
    return httpx.post(f"{fleet.url}/v1/{route}", json=body, timeout=PATIENCE_S)


def cpu_of_children():
    """The CPU time of each of the sandboxes' children. They are our grandchildren."""
    found = {}
    for server in psutil.Process().children():
        with suppress(psutil.Error):
            if "specfleet_common.sandbox.server" in server.cmdline():
                for child in server.children():
                    with suppress(psutil.Error):
                        found[child] = child.cpu_times().user
    return found


@pytest.mark.parametrize(
    "request_",
    [
        {"prompt": "red green", "stop_token_ids": [7], "logit_bias": {"70": 4, "9": -1}},
        {"prompt_token_ids": [5, 6], "regex": "[a-f]{5}", "logprobs": True, "top_logprobs": 2},
        {"messages": history(3), "choice": ["red", "blue"]},
        {"messages": [HI], "tools": [tool("f", a={"type": "boolean"})], "tool_choice": "required"},
        {"messages": [HI], "response_format": {"type": "json_object"}, "stop": ["e"]},
    ],
)
def test_a_large_request_gets_the_answer_of_a_small_one(fleet, request_):
    request_ = request_ | {"seed": 3, "max_tokens": 60}
    small, large = (fleet.generate(**request_ | more).events[-1] for more in ({}, PADDING))
    assert large["metadata"] == PADDING["metadata"]
    for field in ("finish_reason", "token_ids", "text", "tool_calls", "usage"):
        assert large.get(field) == small.get(field)
    assert ("logprobs" in large) == ("logprobs" in request_)


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_a_cancel_or_a_deadline_ends_the_work_on_a_prompt(fleet, ending):
    fleet.generate(**SHORT | PADDING)  # the sandbox is up
    before = cpu_of_children()  # other tests' grammars keep idle children

    def busy_children():
        return [one for one, cpu_s in cpu_of_children().items() if cpu_s - before.get(one, 0) > 0.3]

    stalled = fleet.send(**STALLED, id=ending, timeout_s=3 if ending == "timeout" else None)
    if ending == "cancel":
        wait_until(busy_children)
        for neighbour in (SHORT, SHORT | PADDING):
            assert fleet.generate(**neighbour)["type"] == "done"
        assert not fleet.entries(stalled)
        fleet.cancel(stalled)
        result = fleet.result(stalled)
        assert (result["finish_reason"], result["usage"]["total_tokens"]) == ("cancelled", 0)
    else:
        assert fleet.result(stalled)["code"] == "timeout"
    deadline = time.monotonic() + 10  # left alone, the child would run three times as long
    while busy_children():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_id_that_a_large_and_a_small_entry_ask_for_goes_to_one_of_them(fleet):
    with fleet.redis.pipeline() as both:
        for more in (PADDING, {}):
            body = json.dumps(SHORT | {"id": "wanted"} | more)
            both.xadd(f"{fleet.namespace}:requests", {"json": body})
        entries = set(both.execute())
    (other,) = entries - {fleet.result("wanted").events[0]["entry_id"]}
    assert "in use" in fleet.result(other)["message"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: [HI | {"content": "x y " * 1_750_000}],
        lambda: with_arguments(json.dumps({"a": "x y " * 1_750_000})),
        lambda: [HI] * 110_000,
        lambda: history(6000),
    ],
)
def test_a_chat_that_cannot_fit_costs_the_fleet_s_processes_little(fleet, build):
    data = json.dumps({"messages": build()}).encode()
    before = psutil.Process().memory_info().rss
    response = httpx.post(f"{fleet.url}/v1/chat/completions", content=data, timeout=PATIENCE_S)
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert psutil.Process().memory_info().rss - before < 200 * 2**20


def test_the_gateway_answers_a_large_body_as_it_does_a_small_one(fleet):
    for route, body in (
        ("chat/completions", {"messages": history(2), "logprobs": True, "top_logprobs": 2}),
        ("completions", {"prompt": ["red", "é"], "echo": True, "stop": ["zz"]}),
        ("completions", {"prompt": [[5], [6]], "structured_outputs": {"choice": ["a", "b"]}}),
    ):
        body |= {"n": 2, "seed": 5, "max_tokens": 5, "logit_bias": {"70": 2}}
        small, large = (post(fleet, body | more, route).json() for more in ({}, PADDING))
        assert large["choices"] == small["choices"]
    wrong = post(fleet, {"prompt": [-1]} | PADDING, "completions")
    assert (wrong.status_code, wrong.json()["error"]["param"]) == (400, "prompt")


def test_a_long_answer_repeats_the_scores_of_its_pieces(fleet):
    body = {"prompt": "red", "max_tokens": 520, "ignore_eos": True, "seed": 2}
    _, *pieces, done = fleet.generate(**body, logprobs=True, top_logprobs=20).events
    rows = json.loads(done["logprobs"])
    assert rows == [row for piece in pieces for row in json.loads(piece["logprobs"])]
    whole = post(fleet, body | {"logprobs": 20}, "completions").json()["choices"][0]["logprobs"]
    assert whole["token_logprobs"] == pytest.approx([row["logprob"] for row in rows])


def test_large_entries_past_the_room_for_them_wait_in_redis(fleet, monkeypatch):
    expected = fleet.generate(**SHORT)["token_ids"]
    monkeypatch.setattr(active_requests, "MAX_UNDECODED_BYTES", 2 * SMALL_BYTES)
    fetched, fetch = [], Intake.fetch
    monkeypatch.setattr(Intake, "fetch", lambda *args: fetched.append(args) or fetch(*args))
    with fleet.redis.pipeline() as burst:
        for _ in range(6):
            burst.xadd(f"{fleet.namespace}:requests", {"json": json.dumps(SHORT | PADDING)})
        entries = burst.execute()
    assert [fleet.result(entry)["token_ids"] for entry in entries] == [expected] * 6
    assert len(fetched) == 5


def test_a_request_whose_scores_fill_the_orchestrator_ends_by_name(fleet, monkeypatch):
    monkeypatch.setattr(held_scores, "FEW_BYTES", 1000)
    monkeypatch.setattr(held_scores, "MAX_BYTES", 100_000)
    body = {"prompt": "red", "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    failure = fleet.generate(**body)
    assert (failure["code"], "top_logprobs" in failure["message"]) == ("overloaded", True)
    assert fleet.generate(**body, max_tokens=8)["finish_reason"] == "length"
