import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_workers.engine.weights.cutting import cut_columns, cut_outputs
from specfleet_workers.engine.weights.quantised import Blocks, Factors
from tests.support.blocks import matrices, matrix_of


@settings(max_examples=50, deadline=None)
@given(st.data(), st.integers(1, 4), st.integers(1, 12))
def test_the_parts_of_any_matrix_have_its_weights(data, count, blocks):
    matrix = data.draw(matrices(16 * blocks * count))
    whole = matrix.dense()
    if len(matrix) % count == 0:
        outputs = [cut_outputs(matrix, n, count).dense() for n in range(count)]
        assert torch.equal(torch.cat(outputs), whole)
    stored = whole if matrix.order is None else whole[:, matrix.order]
    columns = [cut_columns(matrix, n, count).dense() for n in range(count)]
    assert torch.equal(torch.cat(columns, 1), stored)


def test_a_cut_between_groups_keeps_their_size_and_one_through_them_narrows_it():
    matrix = matrix_of(Blocks(torch.zeros(2, 768).byte(), 4, 128, Factors(torch.ones(2, 6))))
    assert [cut_columns(matrix, 1, n).read(0, 2).group for n in (2, 4, 16)] == [128, 64, 16]
