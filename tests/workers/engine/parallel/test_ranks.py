"""The order in which ranks add their parts."""

from unittest.mock import patch

import torch

from specfleet_workers.engine.parallel import ranks


def test_with_the_same_bits_parts_are_added_in_the_order_of_their_ranks():
    # In bfloat16, 256 + 1 is 256. So each column tells which parts met first.
    parts = torch.tensor([[256, 1], [1, 1], [1, 256], [-256, -256]], dtype=torch.bfloat16)
    for rank, part in enumerate(parts):
        group = ranks.Ranks(torch.device("cpu"), rank, len(parts), sums_in_order=True)
        with patch.object(ranks, "_all_gather", lambda into, _: into.copy_(parts.flatten())):
            assert group.sum(part).tolist() == [0, 2]
