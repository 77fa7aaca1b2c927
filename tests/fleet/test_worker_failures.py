"""Workers that die or hang at a job. Real kills are the chaos driver's."""

import threading
from contextlib import suppress

import pytest

from specfleet_workers.engine.engine import Engine
from specfleet_workers.scheduler.scheduler import Scheduler
from tests.support import models
from tests.support.fleet import Fleet, wait_until

POISON = 299
QUICK = {"member_ttl_s": 2, "orchestrator.lookup": False}


def greedy(prompt, length=30):
    return {"prompt_token_ids": prompt, "temperature": 0, "max_tokens": length}


@pytest.fixture
def deaths(monkeypatch):
    """A worker dies at a job of a type in `deaths.roles` whose prompt is POISON twice."""
    step = Scheduler.step

    class Deaths(list):
        """The number of jobs in each fatal pass."""

        roles = ()

    def die_at_poison(self):
        is_busy = step(self)
        for job, *_ in self.last_pass.parts if self.last_pass else ():
            if job.tokens[:2] == [POISON] * 2 and job.type in seen.roles:
                seen.append(len(self.last_pass.parts))
                raise SystemError("a segmentation fault")
        return is_busy

    seen = Deaths()
    monkeypatch.setattr(Scheduler, "step", die_at_poison)
    return seen


def replace_the_dead(fleet, role, worker, until, **flags):
    while not until():
        wait_until(lambda worker=worker: worker.error or until())
        with suppress(SystemError):  # it may die before it is seen to have joined
            worker = fleet.add_worker(role, **flags)


def has_ended(fleet, *ids):
    return all(fleet.redis.ttl(f"{fleet.namespace}:results:{name}") > 0 for name in ids)


def test_a_request_that_kills_every_target_ends_and_its_neighbours_do_not(any_redis, tiny, deaths):
    deaths.roles, prompts = ["verify"], [[5, 6], [POISON] * 2, [7, 8], [9]]
    with Fleet(any_redis, tiny, **QUICK) as fleet:
        with fleet.start().target.frozen():
            ids = [fleet.send(**greedy(prompt)) for prompt in prompts]
            wait_until(lambda: all(map(fleet.entries, ids)))
        replace_the_dead(fleet, "target", fleet.target, lambda: has_ended(fleet, *ids))
        results = [fleet.result(request_id) for request_id in ids]
        assert not fleet.redis.keys(f"{fleet.namespace}:deaths:*")
    poisoned = results.pop(1)
    assert (poisoned["code"], deaths[1:]) == ("internal", [1, 1])
    assert "3 targets died" in poisoned["message"]
    expected = [models.stock_greedy(tiny, p, 30) for p in prompts if POISON not in p]
    assert [result["token_ids"] for result in results] == expected


def test_a_request_that_kills_every_drafter_goes_on_without_one(any_redis, roomy, deaths):
    deaths.roles, request = (
        ["draft"],
        {"prompt_token_ids": [POISON] * 2, "seed": 1, "ignore_eos": True},
    )
    with Fleet(any_redis, roomy, **QUICK) as fleet:
        request_id, flags = fleet.start(draft=roomy).send(**request), {"draft.model_name": roomy}
        replace_the_dead(fleet, "draft", fleet.drafter, lambda: len(deaths) == 3, **flags)
        wait_until(lambda: fleet.generate(**greedy([5], 8))["stats"]["accepted_tokens"])
        fleet.cancel(request_id)
        assert (fleet.result(request_id)["finish_reason"], len(deaths)) == ("cancelled", 3)


def test_stopping_a_worker_blames_nobody(any_redis, tiny):
    with Fleet(any_redis, tiny, **QUICK) as fleet:
        with fleet.start().target.frozen():
            request_id = fleet.send(**greedy([5], 100), ignore_eos=True)
            wait_until(lambda: fleet.entries(request_id))
            fleet.target.cancel()
        wait_until(lambda: not fleet.fleet()["ready"])
        fleet.result(fleet.send(**greedy([5]), timeout_s=0.5))
        assert not fleet.redis.keys(f"{fleet.namespace}:deaths:*")
        fleet.add_worker("target")
        assert fleet.result(request_id)["token_ids"] == models.stock_greedy(
            tiny, [5], 100, eos_token_id=-1
        )


@pytest.mark.slow
def test_a_long_pass_keeps_its_requests_and_a_stuck_one_loses_them(any_redis, tiny, monkeypatch):
    hangs, go_on, run = threading.Event(), threading.Event(), Engine.run

    def hang_once(self, chunks):
        if chunks[0].sequence.tokens == [POISON] and not hangs.is_set():
            hangs.set()
            go_on.wait()
        return run(self, chunks)

    monkeypatch.setattr(Engine, "run", hang_once)
    monkeypatch.setattr("specfleet_workers.service._STUCK_TTLS", 10**6)
    with Fleet(any_redis, tiny, **QUICK) as fleet:
        request_id = fleet.start().send(**greedy([POISON]))
        fleet.callback(go_on.set)
        hangs.wait()
        assert fleet.generate(**greedy([5]), timeout_s=2.5)["code"] == "timeout"
        assert [member["role"] for member in fleet.members()].count("target") == 1
        fleet.add_worker("target")
        fleet.callback(go_on.set)
        monkeypatch.setattr("specfleet_workers.service._STUCK_TTLS", 1)
        assert fleet.result(request_id)["token_ids"] == models.stock_greedy(tiny, [POISON], 30)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 42])
def test_a_seed_gives_the_same_ids_across_a_killed_target(any_redis, tiny, fair, seed, monkeypatch):
    request, step, passes = {"prompt": "red", "seed": seed, "ignore_eos": True}, Scheduler.step, []

    def die_at_the_fifth_pass(self):
        is_busy = step(self)
        if self.last_pass and self.last_pass.parts[0].job.type == "verify":
            passes.append(self)
            if len(passes) == 5:
                raise SystemError("killed")
        return is_busy

    with Fleet(any_redis, tiny) as fleet:
        calm = fleet.start(draft=fair).generate(**request)
        fleet.add_worker("target")
        monkeypatch.setattr(Scheduler, "step", die_at_the_fifth_pass)
        assert fleet.generate(**request)["token_ids"] == calm["token_ids"]
    assert len(set(passes)) == 2


def test_a_request_ends_if_its_target_comes_back_with_other_weights(any_redis, roomy):
    with Fleet(any_redis, roomy) as fleet:
        request_id = fleet.start().send(prompt="red", ignore_eos=True)
        wait_until(lambda: len(fleet.entries(request_id)) > 2)
        fleet.target.stop()
        fleet.add_worker("target", **{"target.dtype": "bfloat16"})
        assert "weights have changed" in fleet.result(request_id)["message"]
