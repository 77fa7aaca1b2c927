"""A cancel and a deadline end a request in each state in which it can wait."""

from tests.support.fleet import Fleet, wait_until

ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}


def end_both_ways(fleet, meanwhile=lambda: None, **request):
    """Sends the request twice: one copy is cancelled, and the other has a deadline."""
    cancelled = fleet.send(**request)
    late = fleet.send(**request, timeout_s=0.3)
    meanwhile()
    assert fleet.result(late)["code"] == "timeout"
    fleet.cancel(cancelled)
    result = fleet.result(cancelled)
    assert result["finish_reason"] == "cancelled"
    return result


def test_a_request_ends_while_it_waits_for_an_orchestrator_a_target_or_a_slot(any_redis, roomy):
    with Fleet(any_redis, roomy, **{"orchestrator.max_running": 1}) as fleet:
        assert not end_both_ways(fleet, fleet.add_orchestrator, **ENDLESS)["token_ids"]
        assert not end_both_ways(fleet, **ENDLESS)["token_ids"]

        target = fleet.add_worker("target")
        running = fleet.send(**ENDLESS)
        wait_until(lambda: len(fleet.entries(running)) > 1)
        assert not end_both_ways(fleet, **ENDLESS)["token_ids"]

        with target.frozen():
            fleet.cancel(running)
            assert fleet.result(running)["finish_reason"] == "cancelled"
            assert not end_both_ways(fleet, **ENDLESS)["token_ids"]  # it waits for its prefill
        wait_until(lambda: not any(member["load"] for member in fleet.members()))
