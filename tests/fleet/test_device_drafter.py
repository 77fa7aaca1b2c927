"""A fleet whose drafter grows its trees on the device."""

import pytest

from tests.support import models
from tests.support.fleet import Fleet


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_its_trees_are_accepted_and_change_no_token(device, any_redis, tiny):
    """The target stays on the CPU's own kernels, since the interpreter serves only one thread."""
    drafter = {"device": device, "dtype": "float32", "quantize": "none", "graph_rows": 1}
    flags = {f"draft.{name}": value for name, value in drafter.items()}
    flags |= {"draft.kv_cache_gb": 0.004, "target.device": "cpu", "target.tree_rows": 4}
    flags["orchestrator.draft_timeout_s"] = 60
    with Fleet(any_redis, tiny, steady_costs=True, **flags) as fleet:
        fleet.start(tiny)
        (tuning,) = (one["tuning"] for one in fleet.members() if one["role"] == "draft")
        assert (tuning["draft_loop"], tuning["switched_off"]) == (True, {})
        prompt = list(range(20, 29))
        result = fleet.generate(
            prompt_token_ids=prompt, temperature=0, max_tokens=10, ignore_eos=True
        )
    assert result["token_ids"] == models.stock_greedy(tiny, prompt, 10, eos_token_id=-1)
    assert result["stats"]["accepted_by"]["model"] >= 5
