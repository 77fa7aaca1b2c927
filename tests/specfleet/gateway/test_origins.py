"""Tokens' origins, from a fleet's rounds to a caller."""

import json
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from specfleet.client.delivered import Delivered
from specfleet.gateway.fleets import Fleet
from specfleet_common.protocol.events import TokensEvent
from tests.support.fleet import Fleet as RealFleet

ASK = {"regex": "([a-z]{9}: the quick [0-9], ){4}", "seed": 4, "max_tokens": 99}
PROMPTS = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "red"}]},
    "/v1/completions": {"prompt": "red"},
}


@pytest.fixture(scope="module")
def fleet(any_redis, tiny):
    """Its trees do not depend on this machine's timings."""
    with RealFleet(any_redis, tiny, **{"target.tree_rows": 8}) as fleet:
        yield fleet.start()


@pytest.mark.slow
@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize("stream", [False, True])
def test_origins_add_up_to_the_requests_stats(http, fleet, path, stream):
    body = PROMPTS[path] | ASK
    plain = http.post(path, json=body | {"store": False})
    assert "origins" not in plain.text
    body["prediction"] = fleet.result(plain.headers["x-request-id"])["text"]
    answer = http.post(path, json=body | {"return_origins": True, "stream": stream})
    texts = answer.text.split("data: ")[1:-1] if stream else [answer.text]
    origins = [one for text in texts for one in json.loads(text)["choices"][0].get("origins", [])]
    result = fleet.result(answer.headers["x-request-id"])
    stats = result["stats"]
    assert origins == json.loads(result["origins"])
    assert len(origins) == len(result["token_ids"])
    counts = Counter(origin["source"] for origin in origins)
    assert counts.pop("target") in (stats["target_passes"], stats["target_passes"] - 1)
    assert counts == Counter(stats["accepted_by"], grammar=stats["forced_tokens"])
    assert counts["prediction"]
    assert origins[-1]["pass"] == stats["target_passes"]
    assert sum(origin.get("text_length", 0) for origin in origins) == len(result["text"])


@pytest.mark.parametrize("is_known", [True, False])
async def test_an_orchestrator_of_the_last_release_is_not_asked_for_them(is_known):
    async def members():
        return [SimpleNamespace(role="orchestrator", knows_origins=k) for k in (True, is_known)]

    fleet = Fleet(Mock())
    fleet._registry = SimpleNamespace(members=members)
    await fleet.suit(requests := [{"return_origins": True, "prompt": "red"}])
    assert ("return_origins" in requests[0]) == is_known


def test_a_result_that_is_read_again_gives_each_origin_once():
    def piece(*tokens):
        return TokensEvent(text="", token_ids=[*tokens], origins=[{"pass": t} for t in tokens])

    delivered = Delivered()
    delivered.news(piece(1, 2))
    delivered.rewind()
    assert delivered.news(piece(1, 2, 3)) == piece(3)
