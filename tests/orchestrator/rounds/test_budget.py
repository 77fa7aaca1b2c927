"""Costs, prices, and the choices that follow from them. All times here are made up."""

import math
from types import SimpleNamespace

import pytest

from specfleet_common.drafting.costs import CostCurve
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.model.card import ModelIdentity
from specfleet_common.protocol.member import Member
from specfleet_common.protocol.placement import Placement
from specfleet_orchestrator.rounds.ahead import reroot
from specfleet_orchestrator.rounds.budget import Budget, Load, fixed_limits
from specfleet_orchestrator.routing.router import Router
from specfleet_workers.cost_model import CostModel

CPU = CostCurve((1, 6, 12), (0.12, 0.13, 0.25))
GPU = CostCurve((1, 128, 256), (0.02, 0.022, 0.04))
DRAFTER = Load(CostCurve((1, 2, 8), (0.006, 0.007, 0.016)), 1, 0.001)
MODEL = ModelIdentity("m", "tokens", "config")


def size_of_chain(costs, num_requests, acceptance=0.8):
    """Once the request's rate has settled."""
    budget, target = Budget(23), Load(costs, num_requests, 0.001)
    for _ in range(50):
        limits = budget.limits(target, None, 0, 100)
        size = sum(acceptance**depth >= price for depth, price in enumerate(limits.prices, 1))
        budget.record(target, sum(acceptance**depth for depth in range(size + 1)), size + 1, 0.0)
    return size


@pytest.mark.parametrize("costs", [CPU, GPU])
@pytest.mark.parametrize("num_requests", [1, 2, 4, 16, 64, 512])
def test_the_budget_settles_on_the_fastest_chain(costs, num_requests):
    def rate(size):
        return sum(0.8**depth for depth in range(size + 1)) / (
            costs(num_requests * (size + 1)) + 0.001
        )

    assert rate(size_of_chain(costs, num_requests)) > 0.98 * max(map(rate, range(24)))


def test_trees_are_wide_when_idle_and_gone_when_saturated():
    assert size_of_chain(GPU, 1) > size_of_chain(CPU, 1) > size_of_chain(CPU, 16) == 0


def test_a_drafter_must_guess_well_enough_for_its_speed_and_the_load():
    def saves(num_requests=1, drafter=DRAFTER, hit_rate=0.8):
        return Budget(23).drafter_saves_s(Load(CPU, num_requests, 0.001), drafter, hit_rate)

    assert saves() > saves(hit_rate=0.4) > 0
    assert saves(hit_rate=0.03) == saves(num_requests=32) == 0
    assert saves(drafter=Load(CPU, 1, 0.001)) == 0


def test_a_fixed_budget_shares_its_rows():
    assert [fixed_limits(8, load, 23, 99).max_nodes for load in (1, 2, 4, 5, 64)] == [
        23,
        11,
        5,
        0,
        0,
    ]
    assert fixed_limits(8, 2, 23, 99) == TreeLimits.fixed(3, 11, 99)
    assert fixed_limits(8, 1, 23, 0).max_nodes == 0


def test_a_fitted_curve_passes_under_noise_and_goes_on_past_its_end():
    costs = CostCurve.fit([(1, 1.3), (2, 1.0), (4, 3.0), (8, 2.0), (16, 4.0)])
    assert [costs(rows) for rows in (1, 2, 5, 8, 32)] == pytest.approx([1, 1, 1.5, 2, 8])
    assert (costs.rows_within(3, 100), costs.rows_within(3, 10)) == (12, 10)


def test_the_meter_follows_a_slower_machine_and_a_wrong_probe():
    meter = CostModel({1: 1.0, 8: 3.0, 16: 4.0})
    for _ in range(100):
        meter.record(1, 2.0)
        meter.record(8, 2.5)
    assert (meter.costs(1), meter.costs(8)) == pytest.approx((2.0, 2.5), rel=0.05)


def test_the_meter_learns_where_a_flat_curve_bends():
    meter = CostModel({1: 0.015, 256: 0.016})
    meter.record(4096, 1.0, has_prompt=True)
    meter.record(2048, 0.12)
    assert (meter.costs(256), meter.costs(2048)) == pytest.approx((0.016, 0.12))


def test_a_tree_drafted_ahead_is_used_unless_waiting_would_pay():
    chances = [math.log(chance) for chance in (0.9, 0.1, 0.5, 0.9, 0.3, 0.01)]
    ahead = TokenTree([5, 6, 7, 8, 9, 4], [ROOT, ROOT, 0, 2, 3, 2], chances, [False] * 6)
    limits = TreeLimits.fixed(7, 7, 9)
    assert reroot(ahead, [5, 7], limits, wait_price=0.5).tokens == [8, 9]
    assert reroot(ahead, [5, 7], limits, wait_price=0.1) is None
    assert reroot(ahead, [6], limits, 0.5) is reroot(ahead, [5, 3], limits, 0.5) is None


@pytest.mark.parametrize(
    ("other", "competes"),
    [
        (Placement("a", (0, 1, 2, 3), 4), True),
        (Placement("a", (0, 1, 2, 3), 2), False),
        (Placement("a", (4, 5), 8), False),
        (Placement("b", (0, 1, 2, 3), 4), False),
        (Placement("a", (0, 1, 2, 3), 4, "card"), False),
    ],
)
def test_workers_compete_only_for_the_same_cores_or_card(other, competes):
    assert Placement("a", (0, 1, 2, 3), 2).competes_with(other) == competes
    assert other.competes_with(other) == (other.threads > 2)


def test_a_target_on_two_cards_competes_with_a_drafter_on_either():
    target = Placement("a", (0,), 1, "first,second")
    drafters = [Placement("a", (0,), 1, gpu) for gpu in ("first", "second", "third", "")]
    assert [target.competes_with(own) for own in drafters] == [True, True, False, False]


def router_of(**costs):
    router, room = Router(MODEL), {"max_context": 9999, "prefix_tokens": 2048}
    router.update(
        [Member(name=n, role="target", model=MODEL, costs=c, **room) for n, c in costs.items()]
    )
    return router


def request(tokens, salt=""):
    return SimpleNamespace(tokens=tokens, num_remaining=99, setup=SimpleNamespace(cache_salt=salt))


def test_a_request_goes_to_its_prefix_unless_that_target_is_far_busier():
    router, prefix = router_of(a=CPU, b=CPU), list(range(1000))
    holder = router.choose("target", 0, request(prefix))
    holder.prefixes.add(prefix, "")
    holder.requests.add("one")
    assert router.choose("target", 0, request([*prefix, 5])) is holder
    for stranger in (request([5, *prefix]), request(prefix, "salt")):
        assert router.choose("target", 0, stranger) is not holder
    holder.requests.update(map(str, range(20)))
    assert router.choose("target", 0, request(prefix)) is not holder


def test_a_request_leaves_a_slow_target_if_rebuilding_pays():
    router = router_of(a=CPU)
    first, slow = router.choose("target", 0, request([5])), CostCurve((1, 8), (1.0, 1.0))
    first.requests.add("own")
    for costs, length, leaves in ((CPU, 9, False), (slow, 9, True), (slow, 5000, False)):
        members = [
            first.member.model_copy(update={"name": n, "costs": c})
            for n, c in (("a", costs), ("b", CPU))
        ]
        router.update(members)
        assert router.is_too_slow(first, request([5] * length)) == leaves
