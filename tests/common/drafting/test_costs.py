import pytest

from specfleet_common.drafting.costs import CostCurve


def test_a_fitted_curve_passes_under_noise_and_goes_on_past_its_end():
    costs = CostCurve.fit([(1, 1.3), (2, 1.0), (4, 3.0), (8, 2.0), (16, 4.0)])
    assert [costs(rows) for rows in (1, 2, 5, 8, 32)] == pytest.approx([1, 1, 1.5, 2, 8])
    assert (costs.rows_within(3, 100), costs.rows_within(3, 10)) == (12, 10)
