import pytest

from specfleet_workers import cost_model
from specfleet_workers.cost_model import CostModel
from tests.support import models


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


def test_a_mixture_s_first_rows_keep_their_higher_price():
    points = {1: 1.0, 2: 1.6, 4: 2.4, 8: 3.2, 16: 4.0, 32: 6.5, 64: 7.0}
    costs = CostModel(points, expert_rows=16).costs
    assert [costs(rows) for rows in (1, 2, 4, 16, 32)] == pytest.approx([1, 1.6, 2.4, 4, 5])
    assert CostModel(points).costs(2) < 1.1


@pytest.mark.parametrize(("options", "num_rows"), [({"num_experts": 32}, 32), ({}, 4)])
def test_the_probe_goes_on_until_a_pass_has_met_most_experts(
    tmp_path, monkeypatch, options, num_rows
):
    engine = models.load(models.save(models.random_model("qwen3_moe", **options), tmp_path))
    assert engine.expert_rows == num_rows
    monkeypatch.setattr(cost_model, "time_pass", lambda engine, rows: rows**0.5)
    costs = cost_model.probe_costs(engine).costs
    assert costs.rows[-1] == max(16, 2 * num_rows)
    assert costs(num_rows) == num_rows**0.5
