"""The native matrices, against float64. These also run under the sanitizers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from specfleet_workers.engine.backends.native.layout import FLOAT_TYPES, layout_of
from specfleet_workers.engine.backends.native.matrix import NativeMatrix
from specfleet_workers.engine.weights.quantised import Blocks, Factors
from tests.support.blocks import TABLE, matrices, matrix_of


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rounded(x):
    """Each block of 32 inputs, as 8-bit multiples of its largest over 127."""
    blocks = pad(x, (0, -x.shape[1] % 32)).view(len(x), -1, 32)
    largest = blocks.abs().amax(2, keepdim=True).clamp_min(1e-30)
    codes = (blocks * torch.div(torch.tensor(127.0), largest)).round()
    return (codes.double() * (largest / 127)).flatten(1)[:, : x.shape[1]]


def expected_product(matrix, x):
    order = torch.arange(x.shape[1]) if matrix.order is None else matrix.order
    has_codes = layout_of(matrix).format >= len(FLOAT_TYPES)
    inputs = rounded(x[:, order]) if has_codes else x[:, order].double()
    return inputs @ matrix.dense()[:, order].double().T


layers = st.one_of(st.integers(1, 70), st.sampled_from([256, 512, 528, 1100])).flatmap(
    lambda inputs: st.lists(matrices(inputs), min_size=1, max_size=3)
)


@settings(max_examples=150, deadline=None)
@given(layers)
def test_packing_changes_no_weight(parts):
    parts = [parts[0], *parts]  # which join into one
    packed = NativeMatrix(parts)
    weights = torch.cat([part.dense() for part in parts])
    assert torch.equal(packed.look_up(torch.arange(len(weights))), weights)


@settings(max_examples=150, deadline=None)
@given(layers, st.sampled_from([1, 2, 3, 5, 7, 8, 13, 97, 200]), st.data())
def test_a_quantised_row_is_right_and_the_same_beside_any_others(parts, rows, data):
    x = random(rows, parts[0].shape[1]) ** 3
    bias = random(sum(map(len, parts)))
    packed = NativeMatrix(parts, bias)
    whole = packed(x)
    expected = torch.cat([expected_product(part, x) for part in parts], 1) + bias
    # Levels and zeros are summed apart, so the error goes by the scales, and not by the weights.
    scales = [p.read(0, len(p)).scales.values().abs().amax(1) for p in parts]
    sizes = torch.cat([p.dense().abs().amax(1) for p in parts]) + 256 * torch.cat(scales)
    assert ((whole - expected).abs() <= 5e-7 * (x.abs().sum(1, True) * sizes + bias.abs())).all()
    start = data.draw(st.integers(0, rows))
    stop = data.draw(st.integers(start, rows))
    assert torch.equal(packed(x[start:stop]), whole[start:stop])


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize(
    ("bits", "table"), [(4, None), (5, None), (6, None), (8, None), (4, TABLE)]
)
def test_the_largest_codes_and_inputs_overflow_no_sum(bits, table, group):
    codes = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8).repeat(1, 64)
    matrix = matrix_of(Blocks(codes, bits, group, Factors(torch.ones(2, 64 // group)), table=table))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    assert torch.equal(NativeMatrix([matrix])(x), x @ matrix.dense().T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(value):
    codes = torch.full((3, 64), 9, dtype=torch.uint8)
    x = torch.zeros(3, 64)
    x[1, 40] = value
    y = NativeMatrix([matrix_of(Blocks(codes, 4, 32, Factors(torch.ones(3, 2))))])(x)
    assert not y[1].isfinite().any()
    assert not y[::2].any()


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:3])
def test_every_float_is_kept_exactly_in_the_smallest_format(dtype):
    weight = random(131, 37) * torch.logspace(-8, 3, 37)
    weight[0, :3] = torch.tensor([-0.0, 2**-24, -65504])
    weight = weight.to(dtype).float()
    assert FLOAT_TYPES[layout_of(weight).format] == dtype
    assert torch.equal(NativeMatrix([weight])(torch.eye(37)).T, weight)
    assert torch.equal(NativeMatrix([weight]).look_up(torch.arange(131)), weight)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (64, 300), (1030, 70)])
def test_a_dense_row_is_right_and_the_same_beside_any_others(inputs, outputs):
    weight = random(outputs, inputs).bfloat16()
    bias = random(outputs)
    x = random(200, inputs)
    matrix = NativeMatrix([weight], bias)
    whole = matrix(x)
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(whole.double(), expected, atol=2e-4, rtol=0)
    for rows in range(18):
        assert torch.equal(matrix(x[:rows]), whole[:rows])


def test_rows_and_tokens_of_the_wrong_kind_are_refused():
    matrix = NativeMatrix([random(8, 16)])
    for x in (random(2, 15), random(2, 16).double()):
        with pytest.raises(ValueError, match="float32 rows of 16"):
            matrix(x)
    for token in (-1, 8):
        with pytest.raises(IndexError, match="vocabulary of 8"):
            matrix.look_up(torch.tensor([token]))
