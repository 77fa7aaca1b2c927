"""What makes the fleet faster leaves its answers alone."""

import math
import time

import pytest

from specfleet_orchestrator.rounds import drafting
from tests.support import models
from tests.support.fleet import Fleet, wait_until

PROMPT = list(range(20, 29))


def test_measured_costs_change_no_answer(any_redis, tiny, fair):
    with Fleet(any_redis, tiny) as fleet:
        fleet.start(draft=fair)
        prompts = [[n] * 40 for n in range(10, 22)]
        ids = [fleet.send(prompt_token_ids=p, temperature=0, max_tokens=20) for p in prompts]
        outputs = [fleet.result(request_id)["token_ids"] for request_id in ids]
        assert outputs == [models.stock_greedy(tiny, prompt, 20) for prompt in prompts]
        fleet.both(prompt="red", seed=1, regex="[a-z ]{30}: [0-9]{9}")


def test_a_useless_drafter_is_soon_left_alone_and_a_good_one_is_not(
    any_redis, tiny, useless, monkeypatch
):
    def num_passes(draft):
        flags = {"orchestrator.lookup": False, "orchestrator.draft_ahead": "never"}
        flags["draft.kernel"] = "portable"
        with Fleet(any_redis, tiny, steady_costs=True, **flags) as fleet:
            request = {"prompt_token_ids": PROMPT, "temperature": 0, "ignore_eos": True}
            return fleet.start(draft=draft).generate(**request)["stats"]["target_passes"]

    asked, ask = [], drafting.DraftStep.ask
    monkeypatch.setattr(drafting.DraftStep, "ask", lambda *args: asked.append(1) or ask(*args))
    bad = num_passes(useless)
    assert 0 < len(asked) < bad / 2
    assert num_passes(tiny) < bad / 4


@pytest.mark.slow
def test_drafting_ahead_changes_no_answer(any_redis, tiny, fair, monkeypatch):
    found, reroot = [], drafting.reroot

    def never_wait(ahead, committed, limits, _):
        """The real price of a wait depends on how quick this machine's hops are."""
        found.append(reroot(ahead, committed, limits, math.inf))
        return found[-1]

    monkeypatch.setattr(drafting, "reroot", never_wait)
    flags = {"orchestrator.draft_ahead": "always"}
    with Fleet(any_redis, tiny, steady_costs=True, **flags) as fleet:
        fleet.start(draft=fair)
        for extra in ({"temperature": 0}, {"seed": 5}, {"seed": 6, "regex": "([a-z]{3}: 1, ){9}"}):
            request = {"prompt_token_ids": PROMPT, "max_tokens": 40, "min_tokens": 40} | extra
            expected = fleet.generate(**request, speculation="off")["token_ids"]
            request_id = fleet.send(**request)
            while not fleet.redis.ttl(f"{fleet.namespace}:results:{request_id}") > 0:
                with fleet.target.frozen():  # which gives the drafter time
                    time.sleep(0.03)
            assert fleet.result(request_id)["token_ids"] == expected
    assert any(found)


def test_a_repeated_prefix_finds_its_worker_and_its_kv(any_redis, tiny, fair):
    with Fleet(any_redis, tiny) as fleet:
        fleet.start(draft=fair).add_worker("target")

        def cached(prompt, **more):
            result = fleet.generate(prompt_token_ids=prompt, temperature=0, max_tokens=5, **more)
            assert result["token_ids"] == models.stock_greedy(tiny, prompt, 5)
            return result["stats"]["cached_tokens"]

        prefixes = [[n] * 70 for n in (5, 6)]
        with fleet.target.frozen():  # so that each target gets one
            ids = [fleet.send(prompt_token_ids=prefix, max_tokens=1) for prefix in prefixes]
            wait_until(lambda: all(map(fleet.entries, ids)))
        assert [fleet.result(request_id)["stats"]["cached_tokens"] for request_id in ids] == [0, 0]
        assert [cached([*prefix, 9]) for prefix in prefixes] == [70, 70]
        assert cached(prefixes[0], cache_salt="mine") == 0
