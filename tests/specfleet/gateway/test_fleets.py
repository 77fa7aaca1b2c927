"""One gateway for several fleets, and for browsers."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from specfleet.gateway import readiness
from specfleet_common.errors import FatalError
from specfleet_common.settings import load_settings
from tests.support.gateway import gateway
from tests.support.played import Played, events_of

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def fleets(any_redis):
    return {
        name: Played(any_redis, f"test-{uuid.uuid4().hex[:8]}") for name in ("a", "b", "unseen")
    }


@pytest.fixture(scope="module")
def both(any_redis, fleets):
    flags = {"gateway.namespaces": ", ".join(fleet.namespace for fleet in fleets.values())}
    with (
        gateway(any_redis, "unused", **flags, **{"gateway.cors_origins": f"{ORIGIN}:443/"}) as url,
        httpx.Client(base_url=url, verify=False) as http,
    ):
        yield http


@pytest.fixture(autouse=True)
def _both_are_ready(fleets):
    for name in "ab":
        fleets[name].announce(True, name)


def served_by(fleet, http, **body):
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(http.post, "/v1/responses", json={"input": "?"} | body)
        fleet.write((request := fleet.request())["id"], *events_of({"text": "said"}))
    return request, answer.result().json()


def test_the_model_chooses_the_fleet_and_a_conversation_may_change_it(both, fleets):
    assert [model["id"] for model in both.get("/v1/models").json()["data"]] == ["a", "b"]
    assert both.get("/v1/models/b").json()["id"] == "b"
    _, first = served_by(fleets["b"], both, model="b")
    assert both.get(f"/v1/responses/{first['id']}").json()["model"] == "b"
    request, _ = served_by(fleets["a"], both, model="a", previous_response_id=first["id"])
    assert [message["content"] for message in request["messages"]] == ["?", "said", "?"]


@pytest.mark.parametrize(("model", "status"), [("c", 404), (None, 400)])
def test_another_model_or_none_is_refused_with_those_that_are_served(both, model, status):
    answer = both.post("/v1/completions", json={"prompt": "?", "model": model})
    assert (answer.status_code, answer.json()["error"]["param"]) == (status, "model")
    assert "'a' and 'b'" in answer.json()["error"]["message"]


def test_a_fleet_that_is_away_is_unavailable_and_the_other_goes_on(both, fleets, monkeypatch):
    monkeypatch.setattr(readiness, "_GRACE_S", 0)
    both.get("/v1/models")
    fleets["a"].redis.delete(f"{fleets['a'].namespace}:fleet")
    assert both.post("/v1/completions", json={"prompt": "?", "model": "a"}).status_code == 503
    assert served_by(fleets["b"], both, model="b")[1]["status"] == "completed"
    assert both.get("/health").status_code == 200
    fleets["b"].announce(False, "b")
    assert both.get("/health").status_code == 503


def test_only_the_set_origins_may_call_from_a_browser(both, played):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}

    def allowed(http, origin):
        answers = (
            http.options("/v1/messages", headers=asks | {"origin": origin}),
            http.post("/v1/messages", headers={"origin": origin}),  # a page must see errors too
        )
        return [answer.headers.get("access-control-allow-origin") for answer in answers]

    assert allowed(both, ORIGIN) == [ORIGIN, ORIGIN]
    assert allowed(both, "https://other.example") == allowed(played.http, ORIGIN) == [None, None]


@pytest.mark.parametrize(
    ("setting", "value"), [("namespaces", "a,b c"), ("cors_origins", "app.example")]
)
def test_a_wrong_item_of_a_setting_is_named(setting, value):
    with pytest.raises(FatalError, match=value.rpartition(",")[2]):
        load_settings({f"gateway.{setting}": value})
