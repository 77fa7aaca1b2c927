"""Members that lose their connections. Leases last an hour here, so only lifelines can tell."""

import threading
from contextlib import ExitStack
from functools import partial

import pytest

from chaos.servers import ReplicaSet
from specfleet_common.protocol.keys import GROUP
from specfleet_orchestrator.queue.leases import MAX_OWNER_DEATHS
from specfleet_orchestrator.routing.quarantine import MAX_WORKER_DEATHS
from specfleet_workers.engine.engine import Engine
from tests.support import models
from tests.support.fleet import Fleet, wait_until
from tests.support.lifelines import User

NO_LEASES = {"orchestrator.lease_s": 3600, "member_ttl_s": 3600}
ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}
GREEDY = {"prompt_token_ids": [5, 6], "temperature": 0, "max_tokens": 8}


class FragileFleet(Fleet):
    """A fleet in which each member is a user of its own, and so can be cut off."""

    def __init__(self, url, target):
        super().__init__(url, target, **NO_LEASES)
        self._url = url
        self.users = {}

    def join(self, role, **flags):
        self._flags["redis_url"] = (user := User(self._url)).url
        is_worker = role != "orchestrator"
        running = self.add_worker(role, **flags) if is_worker else self.add_orchestrator()
        (name,) = {member["name"] for member in self.members()} - self.users.keys()
        self.users[name] = user
        wait_until(lambda: self.lifeline(name))
        return name, running

    def lifeline(self, name):
        return self.redis.hgetall(f"{self.namespace}:lifeline:{name}")

    def owner(self):
        rows = self.redis.xpending_range(f"{self.namespace}:requests", GROUP, "-", "+", 1)
        return rows[0]["consumer"] if rows else None

    def wait_for_beats(self, name, count):
        seen = set()
        wait_until(lambda: seen.add(self.lifeline(name)["beat_ms"]) or len(seen) > count)

    def goes_on(self, request_id):
        before = len(self.entries(request_id))
        wait_until(lambda: len(self.entries(request_id)) > before + 3)


@pytest.fixture
def stalled(monkeypatch):
    """Until `stalled.go_on` is set, a target that begins a pass of GREEDY's prompt stays in it."""
    run = Engine.run

    class Stalled(list):
        """The threads of those targets."""

        go_on = threading.Event()

    def stall(engine, chunks):
        if chunks[0].sequence.tokens[:2] == GREEDY["prompt_token_ids"]:
            threads.append(threading.current_thread())
            threads.go_on.wait()
        return run(engine, chunks)

    threads = Stalled()
    monkeypatch.setattr(Engine, "run", stall)
    return threads


@pytest.mark.slow
def test_a_stream_leaves_a_target_and_an_orchestrator_that_are_cut_off(real_redis, roomy):
    with FragileFleet(real_redis, roomy) as fleet:
        first = [fleet.join(role)[0] for role in ("orchestrator", "target")]
        fleet.goes_on(request_id := fleet.send(**ENDLESS))
        spare, _ = fleet.join("orchestrator")
        fleet.join("target")
        with fleet.users[first[1]].cut_off():
            fleet.goes_on(request_id)
            with fleet.users[first[0]].cut_off():
                wait_until(lambda: fleet.owner() == spare)
                fleet.goes_on(request_id)
        fleet.cancel(request_id)
        tokens = fleet.result(request_id)["token_ids"]
        assert fleet.generate(**ENDLESS, max_tokens=len(tokens))["token_ids"] == tokens


@pytest.mark.slow
def test_a_request_waits_for_a_target_that_was_cut_off_if_no_other_holds_it(real_redis, roomy):
    with FragileFleet(real_redis, roomy) as fleet:
        judge, long = (fleet.join(role)[0] for role in ("orchestrator", "target"))
        fleet.join("target", **{"target.kv_cache_gb": 0.001})
        request = ENDLESS | {"max_tokens": max(m["max_context"] for m in fleet.members()) - 100}
        assert request["max_tokens"] > min(m["max_context"] or 1e9 for m in fleet.members())
        fleet.goes_on(running := fleet.send(**request))
        with fleet.users[long].cut_off():
            wait_until(lambda: fleet.lifeline(long).get("is_lost") == "1")
            new = fleet.send(**request)
            wait_until(lambda: fleet.entries(new))
            fleet.wait_for_beats(judge, 2)
        for request_id in (running, new):
            fleet.goes_on(request_id)
            fleet.cancel(request_id)
            assert fleet.result(request_id)["finish_reason"] == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("do_return", [True, False])
def test_lost_targets_end_a_request_only_if_none_returns(real_redis, tiny, stalled, do_return):
    with FragileFleet(real_redis, tiny) as fleet:
        fleet.join("orchestrator")
        names = {r.thread: name for name, r in map(fleet.join, ["target"] * MAX_WORKER_DEATHS)}
        fleet.callback(stalled.go_on.set)
        request_id = fleet.send(**GREEDY)
        deaths = f"{fleet.namespace}:deaths:{request_id}"
        with ExitStack() as outages:
            for count in range(1, MAX_WORKER_DEATHS + 1):
                wait_until(lambda count=count: len(stalled) == count)
                outages.enter_context(fleet.users[names[stalled[-1]]].cut_off())
            wait_until(lambda: fleet.redis.hlen(deaths) == MAX_WORKER_DEATHS)
            if not do_return:
                for name in names.values():
                    fleet.redis.pexpire(f"{fleet.namespace}:member:{name}", 1)
                assert "targets died" in fleet.result(request_id)["message"]
                return
        wait_until(lambda: fleet.redis.hlen(deaths) < MAX_WORKER_DEATHS)
        stalled.go_on.set()
        expected = models.stock_greedy(tiny, GREEDY["prompt_token_ids"], GREEDY["max_tokens"])
        assert fleet.result(request_id)["token_ids"] == expected


@pytest.mark.slow
def test_orchestrators_that_were_only_cut_off_do_not_end_a_request(real_redis, tiny, stalled):
    with FragileFleet(real_redis, tiny) as fleet:
        for role in ("orchestrator", "orchestrator", "target"):
            fleet.join(role)
        fleet.callback(stalled.go_on.set)
        request_id = fleet.send(**GREEDY)
        wait_until(lambda: stalled)
        for _ in range(MAX_OWNER_DEATHS):
            accused = fleet.owner()
            with fleet.users[accused].cut_off():
                wait_until(lambda accused=accused: fleet.owner() != accused)
            wait_until(lambda accused=accused: fleet.lifeline(accused)["is_lost"] == "0")
        owners = fleet.redis.hget(f"{fleet.namespace}:deaths:{request_id}", "owners")
        assert [owner.partition(":")[0] for owner in owners.split()] == [accused]
        stalled.go_on.set()
        expected = models.stock_greedy(tiny, GREEDY["prompt_token_ids"], GREEDY["max_tokens"])
        assert fleet.result(request_id)["token_ids"] == expected


@pytest.mark.slow
def test_failovers_count_against_no_request(tmp_path, tiny, stalled):
    """The request makes no progress, so no token can clear a death."""
    with ExitStack() as stack:
        stack.callback((servers := ReplicaSet(tmp_path)).kill)
        servers.start()
        fleet = stack.enter_context(Fleet(servers.primary.url, tiny, **NO_LEASES))
        fleet._flags["redis_url"] = servers.url
        fleet.start().add_orchestrator()
        fleet.add_worker("target")
        fleet.callback(stalled.go_on.set)
        request_id = fleet.send(**GREEDY)
        wait_until(lambda: stalled)
        lifelines = [f"{fleet.namespace}:lifeline:{member['name']}" for member in fleet.members()]
        for how in ("kill", "freeze"):
            servers.settle()
            before = {key: fleet.redis.hget(key, "connection") for key in lifelines}
            servers.fail_over(how)
            fleet.redis = servers.primary.redis
            servers.mend(how)
            for key in lifelines:
                wait_until(partial(_can_judge_again, fleet.redis, key, before[key]))
        (row,) = fleet.redis.xpending_range(f"{fleet.namespace}:requests", GROUP, "-", "+", 1)
        assert row["times_delivered"] == 1
        assert not fleet.redis.keys(f"{fleet.namespace}:deaths:*")
        stalled.go_on.set()
        expected = models.stock_greedy(tiny, GREEDY["prompt_token_ids"], GREEDY["max_tokens"])
        assert fleet.result(request_id)["token_ids"] == expected


def _can_judge_again(redis, key, old_connection):
    line = redis.hgetall(key)
    is_back = line["connection"] != old_connection
    return is_back and int(line["beat_ms"]) > int(line["mended_ms"]) + 2500
