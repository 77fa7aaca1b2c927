"""The shapes of trees that a device drafts."""

from dataclasses import replace

import pytest

from specfleet_common.drafting.calibration import Calibration
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.shape import MAX_STEPS, choose_shape, mean_step

FREE = TreeLimits((1e-9,) * 64, max_depth=64, step_price=0.0)


def right_at(rate):
    calibration = Calibration()
    for _ in range(50):
        calibration.expect(rate)
    return calibration


@pytest.mark.parametrize("width", [1, 2, 4, 9])
def test_each_level_hangs_from_the_one_before_and_holds_the_chain(width):
    shape = choose_shape(FREE, right_at(0.7), width)
    assert len(shape) == MAX_STEPS - 1
    assert max(map(len, shape)) == min(width, 4)
    for depth, (above, level) in enumerate(zip([((),), *shape], shape, strict=False), 1):
        assert level[0] == (0,) * depth
        assert len(set(level)) == len(level)
        assert {ranks[:-1] for ranks in level} <= set(above)


def test_a_chain_goes_on_while_a_step_gains_half_its_price():
    limits = TreeLimits((0.05,) * 16, max_depth=16, step_price=0.6)
    # At 0.8, the steps gain 0.59, 0.46, 0.36 and then 0.28.
    assert [len(choose_shape(limits, right_at(rate), 1)) for rate in (0.3, 0.8)] == [0, 3]
    assert len(choose_shape(limits, right_at(0.8), 1, depth=1, reach=0.8)) == 2


def test_no_guess_lies_deeper_than_the_limits_allow():
    calibration = right_at(0.9)
    assert len(choose_shape(replace(FREE, max_depth=3), calibration, 4)) == 2
    assert len(choose_shape(replace(FREE, max_depth=3), calibration, 4, depth=2)) == 0
    assert len(choose_shape(replace(FREE, prices=(0.01,) * 2), calibration, 4)) == 1
    assert choose_shape(FREE, calibration, 0) == ()


def test_a_loop_is_timed_as_its_mean_step():
    wide, chain = (((0,), (1,), (2,)), ((0, 0), (0, 1))), (((0,),),)
    assert mean_step(3, [wide, chain, ()], 6.0) == (3, 2.0)
    assert mean_step(5, [], 6.0) == (5, 6.0)
