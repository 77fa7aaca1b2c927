"""Costs, prices, and the choices that follow from them. All times here are made up."""

import pytest

from specfleet_common.drafting.costs import CostCurve
from specfleet_orchestrator.rounds.budget import Budget, Guesser
from specfleet_orchestrator.routing.load import Load

CPU = CostCurve((1, 6, 12), (0.12, 0.13, 0.25))
GPU = CostCurve((1, 128, 256), (0.02, 0.022, 0.04))
DRAFTER = Load(CostCurve((1, 2, 8), (0.006, 0.007, 0.016)), 1, 0.001)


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


def test_a_copied_text_takes_few_passes_where_many_would_be_no_faster():
    costs = CostCurve((1, 3, 12), (0.15, 0.2, 0.8))  # three rows or twelve, each costs the same
    assert size_of_chain(costs, 1, acceptance=0.995) == 23
    assert size_of_chain(costs, 16, acceptance=0.995) == 0


def test_trees_are_wide_when_idle_and_gone_when_saturated():
    assert size_of_chain(GPU, 1) > size_of_chain(CPU, 1) > size_of_chain(CPU, 16) == 0


def test_a_drafter_must_guess_well_enough_for_its_speed_and_the_load():
    def saves(num_requests=1, drafter=DRAFTER, hit_rate=0.8):
        target = Load(CPU, num_requests, 0.001)
        return Budget(23).saves_s(target, [Guesser(drafter, hit_rate)], hit_rate)

    assert saves() > saves(hit_rate=0.4) > 0
    assert saves(hit_rate=0.03) == saves(num_requests=32) == 0
    assert saves(drafter=Load(CPU, 1, 0.001)) == 0
