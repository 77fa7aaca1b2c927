import pytest

from specfleet_workers.cost_model import CostModel


def test_the_cost_model_follows_a_slower_machine_and_a_wrong_probe():
    model = CostModel({1: 1.0, 8: 3.0, 16: 4.0})
    for _ in range(100):
        model.record(1, 2.0)
        model.record(8, 2.5)
    assert (model.costs(1), model.costs(8)) == pytest.approx((2.0, 2.5), rel=0.05)


def test_the_cost_model_learns_where_a_flat_curve_bends():
    model = CostModel({1: 0.015, 256: 0.016})
    model.record(4096, 1.0, has_prompt=True)
    model.record(2048, 0.12)
    assert (model.costs(256), model.costs(2048)) == pytest.approx((0.016, 0.12))
