"""A peer's stream, which says how many tokens it held only at its end."""

import pytest

from specfleet.bench.contenders.peer import share_tokens


@pytest.mark.parametrize(
    ("lengths", "num_tokens", "counts"),
    [
        ([12, 1, 3, 0], 4, [1, 1, 1, 1]),
        ([12, 1, 3, 0], 3, [1, 1, 1, 0]),
        ([20, 10, 10, 0], 12, [5, 3, 3, 1]),
        ([0], 5, [5]),
    ],
)
def test_a_peers_tokens_are_shared_among_its_chunks(lengths, num_tokens, counts):
    assert share_tokens(lengths, num_tokens) == counts
