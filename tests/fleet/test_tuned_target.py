"""A fleet whose target runs every Triton kernel, in bfloat16."""

import pytest

from tests.support.fleet import Fleet
from tests.support.seeded import seeded_requests_equal_plain_decoding


@pytest.mark.slow
def test_seeded_requests_equal_plain_decoding_to_the_bit(device, any_redis, tiny, fair):
    """The drafter stays on the CPU's own kernels, since the interpreter serves only one thread."""
    target = {"device": device, "dtype": "bfloat16", "kernel": "triton", "graph_rows": 8}
    flags = {f"target.{name}": value for name, value in target.items()}
    flags |= {"target.kv_cache_gb": 0.004, "target.tree_rows": 8}
    with Fleet(any_redis, tiny, steady_costs=True, **flags) as fleet:
        fleet.start(fair)
        (tuning,) = (one["tuning"] for one in fleet.members() if one["role"] == "target")
        assert (tuning["same_bits"], tuning["switched_off"]) == (True, {})
        seeded_requests_equal_plain_decoding(fleet, 3, range(11, 15), max_tokens=7)
