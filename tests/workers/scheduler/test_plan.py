"""The plan of a pass, against cases worked out by hand. A page holds 16 tokens."""

from copy import deepcopy

from specfleet_common.drafting.costs import CostCurve
from specfleet_workers.scheduler.plan import Decision, Demand, PassLimits, plan

# 32 rows cost four plain passes.
COSTS = CostCurve((1, 8, 16), (1.0, 1.0, 2.0))
LIMITS = PassLimits(
    max_rows=1000,
    prefill_chunk=100,
    num_free_pages=1000,
    costs=COSTS,
    jobs_wait=True,
    expects_rounds=False,
)


def demand(tokens, cached=0, nodes=0, pages=(), **fields):
    usual = {"num_cached_nodes": 0, "is_new": not cached, "is_runnable": True, "is_stale": False}
    return Demand(pages, -(-(tokens + nodes) // 16), tokens, cached, nodes, **usual | fields)


def idle(pages, **fields):
    return demand(16 * len(pages), 16 * len(pages), pages=pages, is_runnable=False, **fields)


def planned(*demands, **limits):
    return plan(demands, LIMITS._replace(**limits))


def rows(*demands, **limits):
    return {one.place: one.num_rows for one in planned(*demands, **limits)}


def evictions(*demands, **limits):
    """For each job the requests that it evicts, or None if it has no room."""
    decisions = planned(*demands, **{"num_free_pages": 0} | limits)
    return {one.place: list(one.evicted) if one.has_room else None for one in decisions}


def test_a_round_gets_a_row_for_each_uncached_token_and_new_node():
    draft_step = demand(50, 50, nodes=7, num_cached_nodes=4)
    assert rows(demand(50, 48, nodes=7), idle([0]), draft_step) == {0: 9, 2: 3}


def test_prefills_share_one_chunk_and_a_tree_comes_only_with_the_last_token():
    assert rows(demand(60, nodes=5), demand(60, nodes=5), demand(60)) == {0: 65, 1: 40}


def test_beside_a_round_a_prefill_costs_four_plain_passes():
    decisions = planned(demand(500), demand(50, 49))
    assert [(one.num_rows, one.is_prefill) for one in decisions] == [(32, True), (1, False)]


def test_a_prefill_gets_as_many_rows_as_there_are_rounds_up_to_its_chunk():
    assert rows(demand(500), *[demand(50, 49)] * 40)[0] == 40
    assert rows(demand(500), *[demand(50, 49)] * 140)[0] == 100


def test_a_prefill_waits_for_running_requests_only_if_jobs_wait():
    assert rows(demand(500), expects_rounds=True) == {}
    assert rows(demand(500), expects_rounds=True, jobs_wait=False) == {0: 100}


def test_a_short_prompt_is_no_prefill_but_the_short_end_of_a_long_one_is():
    assert rows(demand(32), expects_rounds=True) == {0: 32}
    assert rows(demand(33), expects_rounds=True) == {}
    assert rows(demand(108, 100, is_new=True), expects_rounds=True) == {}


def test_a_full_pass_ends_at_the_first_job_that_does_not_fit_which_keeps_its_room():
    wide, narrow = demand(50, 49, nodes=5), demand(50, 49)
    assert planned(wide, wide, narrow, max_rows=10)[1:] == [Decision(1, 0, evicted=[])]


def test_the_first_job_is_cut_to_the_pass_but_for_its_tree():
    assert rows(demand(30, nodes=5), max_rows=10) == {0: 10}
    assert rows(demand(50, 49, nodes=20), max_rows=10) == {0: 21}


def test_free_pages_go_in_order_and_a_small_job_may_pass_a_large_one():
    assert evictions(demand(32), demand(32), demand(16), num_free_pages=3) == {
        0: [],
        1: None,
        2: [],
    }


def test_the_last_requests_are_evicted_and_no_more_than_needed():
    assert evictions(demand(32), idle([0]), idle([1]), idle([]), idle([2])) == {0: [4, 2]}


def test_an_earlier_request_is_evicted_only_if_stale_and_then_first():
    assert evictions(idle([0]), demand(16)) == {1: None}
    assert evictions(idle([0], is_stale=True), demand(16), idle([1])) == {1: [0]}


def test_nobody_is_evicted_in_vain():
    assert planned(demand(32), idle([0]), num_free_pages=0) == [Decision(0, has_room=False)]


def test_a_shared_page_is_freed_only_with_its_last_user():
    assert evictions(demand(32), idle([0]), idle([0, 1])) == {0: [2, 1]}
    assert evictions(idle([0]), demand(32), idle([0, 1])) == {1: None}
    assert evictions(demand(16), demand(16), idle([0]), idle([0, 1])) == {0: [3], 1: [2]}


def test_an_evicted_job_is_rebuilt_from_its_first_token_if_jobs_wait():
    demands = demand(16), demand(20, 19, nodes=2, pages=[0, 1, 2])
    assert rows(*demands, num_free_pages=0) == {0: 16, 1: 22}
    assert rows(*demands, num_free_pages=0, jobs_wait=False) == {0: 16}


def test_planning_changes_none_of_its_arguments():
    demands = [demand(32), demand(20, 19, pages=[0, 1])]
    before = deepcopy(demands)
    assert plan(demands, LIMITS._replace(num_free_pages=0))[0].evicted == [1]
    assert demands == before
