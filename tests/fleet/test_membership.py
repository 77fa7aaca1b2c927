"""Fleets of other shapes, and members that come and go."""

import pytest

from specfleet_common.errors import DrafterRefusedError, FatalError
from specfleet_workers.engine.engine import Engine
from tests.support import models
from tests.support.fleet import Fleet, wait_until

PROMPT = list(range(20, 29))
NO_LOOKUP = {"orchestrator.lookup": False}
GREEDY = {"prompt_token_ids": PROMPT, "temperature": 0, "max_tokens": 40}


def test_a_drafter_that_cannot_translate_is_refused_and_the_fleet_serves(any_redis, tiny, lossy):
    with Fleet(any_redis, tiny) as fleet:
        with pytest.raises(DrafterRefusedError, match=f"{lossy} cannot draft for {tiny}"):
            fleet.start(draft=lossy)
        assert fleet.generate(**GREEDY)["token_ids"] == models.stock_greedy(tiny, PROMPT, 40)


def test_a_drafter_that_started_first_leaves_when_another_target_comes(any_redis, tiny, stranger):
    with Fleet(any_redis, tiny, **NO_LOOKUP) as fleet:
        drafter = fleet.add_worker(
            "draft", **{"draft.model_name": stranger, "target.model_name": None}
        )
        assert fleet.start().generate(**GREEDY)["stats"]["drafted_tokens"] == 0
        assert f"{stranger} cannot draft for {tiny}" in str(wait_until(lambda: drafter.error))


def test_a_namespace_serves_one_target_model(any_redis, tiny, useless, stranger):
    with Fleet(any_redis, tiny) as fleet:
        fleet.start()
        for other in (useless, stranger):
            with pytest.raises(FatalError, match=f"serves {tiny} .* and {other} differs"):
                fleet.add_worker("target", **{"target.model_name": other})


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_output_may_outgrow_the_drafters_context(any_redis, tmp_path, family):
    model, prompt = models.random_model(family), list(range(100, 160))
    target = models.save(model, tmp_path / "target")
    model.config.max_position_embeddings = 64
    if family == "gpt2":
        model.transformer.wpe.weight.data = model.transformer.wpe.weight.data[:64].clone()
    with Fleet(any_redis, target, steady_costs=True) as fleet:
        fleet.start(draft=models.save(model, tmp_path / "draft"))
        result = fleet.generate(prompt_token_ids=prompt, temperature=0, ignore_eos=True)
    assert result["token_ids"] == models.stock_greedy(target, prompt, 68, eos_token_id=-1)
    assert result["stats"]["accepted_tokens"] > 0


@pytest.mark.slow
def test_many_of_each_role_share_the_work(redis_url, tiny, fair):
    with Fleet(redis_url, tiny, steady_costs=True) as fleet:
        fleet.start(draft=fair)
        fleet.add_orchestrator()
        fleet.add_worker("target")
        fleet.add_worker("draft", **{"draft.model_name": tiny})
        prompts = [[n, n + 1] for n in range(10, 34)]
        ids = [fleet.send(prompt_token_ids=p, temperature=0, max_tokens=12) for p in prompts]
        outputs = [fleet.result(request_id)["token_ids"] for request_id in ids]
        workers = {
            span.attributes.get("specfleet.worker") for span in fleet.spans.get_finished_spans()
        }
    assert outputs == [models.stock_greedy(tiny, prompt, 12) for prompt in prompts]
    assert len(workers - {None}) == 4


def test_requests_that_share_a_target_share_its_passes(any_redis, tiny, fair, monkeypatch):
    sizes, run = [], Engine.run

    def count(engine, chunks):
        if engine.fingerprint == target["fingerprint"]:
            sizes.append(len(chunks))
        return run(engine, chunks)

    with Fleet(any_redis, tiny, **{"target.kernel": "portable"}) as fleet:
        fleet.start(draft=fair)
        (target,) = (member for member in fleet.members() if member["role"] == "target")
        monkeypatch.setattr(Engine, "run", count)
        with fleet.target.frozen():
            ids = [
                fleet.send(prompt="a", seed=n, max_tokens=100, ignore_eos=True) for n in range(4)
            ]
            wait_until(lambda: all(map(fleet.entries, ids)))
        passes = [fleet.result(request_id)["stats"]["target_passes"] for request_id in ids]
    assert sum(sizes) == sum(passes)
    assert sum(sizes) / len(sizes) > 3


@pytest.mark.slow
def test_more_requests_than_the_cache_holds_all_finish(any_redis, tiny, fair):
    small = {f"{role}.kv_cache_gb": 100 * 512 / 1e9 for role in ("target", "draft")}
    with Fleet(any_redis, tiny, steady_costs=True, **small) as fleet:
        fleet.start(draft=fair)
        prompts = [[n] * 20 for n in range(10, 16)]
        ids = [fleet.send(prompt_token_ids=p, temperature=0, max_tokens=30) for p in prompts]
        outputs = [fleet.result(request_id)["token_ids"] for request_id in ids]
        assert "context of 96" in fleet.generate(prompt_token_ids=[5] * 100)["message"]
    assert outputs == [models.stock_greedy(tiny, prompt, 30) for prompt in prompts]


def test_requests_and_cancels_wait_for_the_fleet(redis_url, tiny):
    with Fleet(redis_url, tiny) as fleet:
        kept, cancelled = fleet.send(**GREEDY), fleet.send(**GREEDY)
        fleet.cancel(cancelled)
        fleet.add_orchestrator()
        assert fleet.result(cancelled)["finish_reason"] == "cancelled"
        assert (wait_until(fleet.fleet)["ready"], fleet.entries(kept)) == (False, [])
        fleet.add_worker("target")
        assert fleet.result(kept)["token_ids"] == models.stock_greedy(tiny, PROMPT, 40)


def test_a_request_outlives_both_its_workers(any_redis, roomy):
    request = {"prompt": "red", "seed": 3, "ignore_eos": True}
    with Fleet(any_redis, roomy, steady_costs=True) as fleet:
        request_id = fleet.start(draft=roomy).send(**request)

        def goes_on():
            before = len(fleet.entries(request_id))
            wait_until(lambda: len(fleet.entries(request_id)) > before + 3)

        goes_on()
        fleet.drafter.stop()
        fleet.target.stop()
        fleet.add_worker("target")
        goes_on()
        fleet.cancel(request_id)
        tokens = fleet.result(request_id)["token_ids"]
        assert fleet.generate(**request, max_tokens=len(tokens))["token_ids"] == tokens


def test_a_frozen_drafter_costs_only_its_trees(any_redis, tiny):
    with Fleet(
        any_redis, tiny, steady_costs=True, **NO_LOOKUP | {"orchestrator.draft_timeout_s": 0.2}
    ) as fleet:
        with fleet.start(draft=tiny).drafter.frozen():
            result = fleet.generate(**GREEDY)
        assert result["token_ids"] == models.stock_greedy(tiny, PROMPT, 40)
        assert result["stats"]["drafted_tokens"] == 0


def test_a_job_that_redis_lost_is_sent_again(any_redis, tiny, monkeypatch):
    monkeypatch.setattr("specfleet_orchestrator.rounds.verifying.RESEND_S", 0.3)
    with Fleet(any_redis, tiny) as fleet:
        fleet.start()
        (name,) = [member["name"] for member in fleet.members() if member["role"] == "target"]
        with fleet.target.frozen():
            request_id = fleet.send(**GREEDY)
            # A read that was under way takes the first; so let two arrive, and lose them both.
            wait_until(lambda: fleet.redis.xlen(f"{fleet.namespace}:inbox:{name}") > 1)
            fleet.redis.delete(f"{fleet.namespace}:inbox:{name}")
        assert fleet.result(request_id)["token_ids"] == models.stock_greedy(tiny, PROMPT, 40)


def test_an_orchestrator_that_stops_leaves_the_group(real_redis, tiny):
    """Not on fakeredis, where a blocked read outlives its connection and joins again."""
    with Fleet(real_redis, tiny) as fleet:
        fleet.start().generate(**GREEDY)
        fleet.orchestrator.stop()
        assert fleet.redis.xinfo_consumers(f"{fleet.namespace}:requests", "orchestrators") == []


def test_an_id_belongs_to_the_first_entry_even_while_it_waits(redis_url, tiny):
    with Fleet(redis_url, tiny) as fleet:
        fleet.send(id="mine", **GREEDY)
        fleet.send(id="mine", **GREEDY)
        later = fleet.add(id="mine", prompt="red", max_tokenz=2)
        fleet.add_orchestrator()
        assert "in use" in fleet.result(later)["message"]
        assert fleet.redis.xlen(f"{fleet.namespace}:requests") == 1
        fleet.add_worker("target")
        assert fleet.result("mine")["finish_reason"] == "length"
        assert not fleet.redis.exists(f"{fleet.namespace}:claims")


def test_a_request_moves_to_a_target_with_a_shorter_context_if_it_can(any_redis, tiny):
    with Fleet(any_redis, tiny) as fleet:
        longer = fleet.start().target
        request = {"prompt_token_ids": PROMPT, "temperature": 0, "ignore_eos": True}
        with longer.frozen():
            open_ended, fixed = fleet.send(**request), fleet.send(**request, max_tokens=100)
            wait_until(lambda: fleet.entries(open_ended) and fleet.entries(fixed))
            longer.cancel()
        longer.stop()
        fleet.add_worker("target", **{"target.max_context": 40})
        result = fleet.result(open_ended)
        assert (result["usage"]["total_tokens"], result["finish_reason"]) == (40, "length")
        assert fleet.result(fixed)["code"] == "unavailable"
