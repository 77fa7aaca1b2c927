"""The plan of a pass, against cases worked out by hand. A page holds 16 tokens."""

from copy import deepcopy
from uuid import uuid4

from specfleet_common.drafting.costs import CostCurve
from specfleet_common.protocol.share import Share
from specfleet_workers.scheduler.demand import Demand, PassLimits
from specfleet_workers.scheduler.plan import Decision, plan
from specfleet_workers.scheduler.room import by_right_to_kv

# 32 rows cost four plain passes.
COSTS = CostCurve((1, 8, 16), (1.0, 1.0, 2.0))
FLAT = CostCurve((1, 8), (1.0, 1.0))
LIMITS = PassLimits(
    max_rows=1000,
    prefill_chunk=100,
    num_free_pages=1000,
    costs=COSTS,
    deep_tokens=10**9,
    jobs_wait=True,
)


def demand(tokens, cached=0, nodes=0, pages=(), tenant="", call=None, priority=0, **fields):
    usual = {"num_cached_nodes": 0, "is_new": not cached, "is_runnable": True, "is_stale": False}
    usual |= {"is_expected": False, "is_bulk": False, "came_at": 0.0, "num_missed": 0}
    usual |= {"share": Share(tenant, call or uuid4().hex, priority)}
    return Demand(pages, -(-(tokens + nodes) // 16), tokens, cached, nodes, **usual | fields)


def idle(pages, **fields):
    return demand(16 * len(pages), 16 * len(pages), pages=pages, is_runnable=False, **fields)


EXPECTED = idle([], is_expected=True)


def planned(*demands, **limits):
    return plan(demands, LIMITS._replace(**limits))


def rows(*demands, **limits):
    return {one.place: one.num_rows for one in planned(*demands, **limits)}


def evictions(*demands, **limits):
    """For each job the requests that it evicts, or None if it has no room."""
    decisions = planned(*demands, **{"num_free_pages": 0, "costs": FLAT} | limits)
    return {one.place: list(one.evicted) if one.has_room else None for one in decisions}


def test_a_round_gets_a_row_for_each_uncached_token_and_new_node():
    draft_step = demand(50, 50, nodes=7, num_cached_nodes=4)
    assert rows(demand(50, 48, nodes=7), idle([0]), draft_step) == {0: 9, 2: 3}


def test_prefills_share_one_chunk_and_a_tree_comes_only_with_the_last_token():
    prompts = demand(60, nodes=5), demand(60, nodes=5), demand(60)
    assert rows(*prompts, costs=FLAT) == {0: 65, 1: 40}


def test_a_lone_prompt_goes_in_passes_that_a_newcomer_can_wait_out():
    assert rows(demand(500)) == {0: 32}
    assert rows(demand(64)) == {0: 64}


def test_beside_a_round_a_prefill_costs_four_plain_passes():
    decisions = planned(demand(500), demand(50, 49))
    assert [(one.num_rows, one.is_prefill) for one in decisions] == [(32, True), (1, False)]


def test_a_prefill_gets_as_many_rows_as_there_are_rounds_up_to_its_chunk():
    assert rows(demand(500), *[demand(50, 49)] * 40, jobs_wait=False)[0] == 40
    assert rows(demand(500), *[demand(50, 49)] * 140, jobs_wait=False)[0] == 100


def test_a_prefill_waits_for_running_requests_only_if_jobs_wait():
    assert rows(demand(500), EXPECTED) == {}
    assert rows(demand(500), EXPECTED, jobs_wait=False) == {0: 32}


def test_a_short_prompt_is_no_prefill_but_the_short_end_of_a_long_one_is():
    assert rows(demand(32), EXPECTED) == {0: 32}
    assert rows(demand(33), EXPECTED) == {}
    assert rows(demand(108, 100, is_new=True), EXPECTED) == {}


def test_a_job_that_does_not_fit_the_pass_waits():
    wide, narrow = demand(50, 49, nodes=5), demand(50, 49)
    assert rows(wide, wide, narrow, max_rows=10) == {0: 6, 2: 1}


def test_the_first_job_is_cut_to_the_pass_but_for_its_tree():
    assert rows(demand(30, nodes=5), max_rows=10) == {0: 10}
    assert rows(demand(50, 49, nodes=20), max_rows=10) == {0: 21}


def test_free_pages_go_in_order_and_a_small_job_may_pass_a_large_one():
    demands = demand(32), demand(32), demand(16)
    assert evictions(*demands, num_free_pages=3) == {0: [], 1: None, 2: []}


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
    assert evictions(demand(16), demand(16), idle([0]), idle([0, 1])) == {0: [3], 1: [3, 2]}


def test_a_victim_loses_only_its_last_pages():
    decisions = planned(demand(16), demand(32), idle([0, 1, 2, 3, 4]), num_free_pages=0)
    assert [one.evicted for one in decisions] == [{2: 4}, {2: 2}]


def test_an_evicted_job_sits_the_pass_out():
    demands = demand(16), demand(20, 19, nodes=2, pages=[0, 1, 2])
    assert rows(*demands, num_free_pages=0) == {0: 16}


def test_a_job_that_got_rows_and_is_then_evicted_loses_them():
    first, later = demand(17, 16, pages=[0]), demand(20, 19, pages=[1, 2], num_missed=1)
    assert rows(first, later, num_free_pages=0) == {0: 1, 1: 0}


def test_planning_changes_none_of_its_arguments():
    demands = [demand(32), demand(20, 19, pages=[0, 1])]
    before = deepcopy(demands)
    assert plan(demands, LIMITS._replace(num_free_pages=0))[0].evicted == {1: 0}
    assert demands == before


def rounds(count, cached=49, **fields):
    return [demand(cached + 1, cached, **fields) for _ in range(count)]


def test_a_short_prompt_overtakes_a_long_one_which_still_gets_a_turn():
    assert rows(demand(2000, 100, is_new=True), demand(84, came_at=1.0)) == {0: 4, 1: 28}


def test_a_short_prompt_overtakes_the_choices_of_a_call_that_are_shorter_only_one_by_one():
    assert rows(*[demand(40, call="many")] * 64, demand(84, came_at=1.0)) == {0: 4, 64: 28}


def test_tenants_get_equal_rows_however_many_jobs_they_have():
    given = rows(*rounds(100, tenant="greedy"), *rounds(20, tenant="modest"))
    assert list(given) == [place for n in range(16) for place in (n, 100 + n)]


def test_what_one_tenant_leaves_goes_to_the_others():
    given = rows(*rounds(100, tenant="greedy"), *rounds(2, tenant="modest"))
    assert sorted(given) == [*range(30), 100, 101]


def test_the_choices_of_a_call_count_as_one_request():
    given = rows(*rounds(100, call="many"), *rounds(3))
    assert sorted(given) == [*range(29), 100, 101, 102]


def test_rounds_that_sat_out_go_first():
    assert sorted(rows(*rounds(50), *rounds(32, num_missed=1))) == list(range(50, 82))


def test_priority_orders_a_tenants_jobs_but_starves_none_and_counts_for_nothing_outside():
    urgent = rounds(100, priority=-1)
    assert sorted(rows(*rounds(2), *urgent)) == [0, *range(2, 34)]
    assert len(rows(*rounds(20, tenant="other"), *urgent).keys() & set(range(20))) == 16
    assert rows(demand(500), demand(900, priority=-1, came_at=1.0)) == {0: 4, 1: 28}


def test_a_row_deep_in_a_context_counts_for_more():
    # Each of these rounds has a load of 1 + 4 * 750 / 1000.
    deep = rounds(64, cached=750, tenant="deep")
    given = rows(*deep, *rounds(64, cached=1, tenant="shallow"), deep_tokens=1000)
    assert sorted(given) == [*range(4), *range(64, 80)]


def test_bulk_jobs_get_the_rows_that_make_a_pass_half_as_long_again():
    assert sorted(rows(*rounds(1), *rounds(100, is_bulk=True))) == list(range(12))
    assert len(rows(*rounds(100, is_bulk=True))) == 32


def test_bulk_jobs_get_a_turn_even_in_a_full_pass():
    given = rows(*rounds(100), demand(500), *rounds(5, is_bulk=True), demand(500, is_bulk=True))
    assert {place: count for place, count in given.items() if place > 100} == {101: 1, 106: 4}


def test_kv_goes_to_each_tenants_first_request_and_each_calls_first_choice_before_any_second():
    names = ["a/many", "a/many", "a/many", "a/one", "b/x", "b/y"]
    requests = [(Share(*name.split("/")), False) for name in names]
    assert by_right_to_kv(requests) == [0, 4, 3, 5, 1, 2]


def test_kv_goes_by_priority_and_then_to_small_requests():
    large, small = (Share("", "large"), True), (Share("", "small"), False)
    assert by_right_to_kv([large, small, (Share("", "urgent", -1), True)]) == [2, 1, 0]
    assert by_right_to_kv([large, (Share("other", "small"), False)]) == [1, 0]


def test_further_choices_wait_for_a_call_that_has_had_no_token():
    choices = [demand(33, 32, call="many", is_new=True) for _ in range(63)]
    newcomer = demand(84, came_at=1.0)
    assert 63 not in rows(*choices, newcomer)
    assert rows(*choices, newcomer, idle([0], call="many"))[63] >= 28


def test_a_tenant_with_only_a_short_prompt_gets_three_parts_in_four():
    crowd = [demand(50, 49, tenant="crowd") for _ in range(64)]
    assert rows(demand(84, tenant="new"), *crowd)[0] >= 24
    assert rows(demand(84, tenant="new"), *crowd, idle([0], tenant="new"))[0] < 24


def test_a_job_takes_a_recurrent_state_only_from_a_later_or_stale_request_with_all_its_pages():
    holder, limits = idle([0, 1], holds_state=True), {"num_free_pages": 99, "num_free_states": 0}
    assert evictions(holder, demand(5), **limits) == {1: None}
    assert evictions(holder._replace(is_stale=True), demand(5), **limits) == {1: [0]}
    (decision,) = planned(demand(5), holder, idle([]), **limits)
    assert decision.evicted == {1: 0}
    assert evictions(demand(5), demand(5), **limits | {"num_free_states": 1}) == {0: [], 1: None}
    assert evictions(demand(33, 32, pages=[0, 1], holds_state=True), holder, **limits) == {0: []}
