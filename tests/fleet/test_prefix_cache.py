"""A conversation's later turns read only what is new."""

import pytest

from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.engine import Engine
from tests.support import models
from tests.support.fleet import Fleet, wait_until
from tests.support.scoring import prompt_of

# As with the default pair, the system prompt takes half of the cache.
FLAGS = {f"{role}.kv_cache_gb": 1024 * 512 / 1e9 for role in ("target", "draft")}
FLAGS |= {"draft.quantize": "none", "draft.kv_dtype": "float32", "target.tree_rows": 16}
GREEDY = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}


@pytest.mark.parametrize("kernel", ["auto", pytest.param("portable", marks=pytest.mark.slow)])
def test_each_later_turn_reads_only_its_new_tokens(any_redis, roomy, monkeypatch, kernel):
    run, first_rows = Engine.run, {}

    def note_where_each_sequence_begins(engine, chunks):
        for chunk in chunks:
            first_rows.setdefault(chunk.sequence, chunk.sequence.num_cached)
        return run(engine, chunks)

    with Fleet(any_redis, roomy, **FLAGS | {"target.kernel": kernel}) as fleet:
        fleet.start(draft=roomy)
        monkeypatch.setattr(Engine, "run", note_where_each_sequence_begins)
        history = prompt_of(500)
        for turn in range(5):
            first_rows.clear()
            prompt = history + prompt_of(21, seed=turn + 1)
            result = fleet.generate(prompt_token_ids=prompt, **GREEDY)
            num_kept = len(history) - 1 if turn else 0  # an answer's last token was never run
            assert result["stats"]["cached_tokens"] == num_kept
            # The drafter is never told how the last round ended.
            assert len(first_rows) == 2
            assert min(first_rows.values()) >= num_kept - 2 * PAGE_SIZE
            history = prompt + result["token_ids"]
    assert result["token_ids"][:4] == models.stock_greedy(roomy, prompt, 4)


@pytest.mark.slow
def test_a_drafter_on_a_cpu_keeps_only_as_much_as_the_targets_unless_told(any_redis, roomy):
    def kept():
        return sorted(one["prefix_tokens"] for one in fleet.members() if one["role"] == "draft")

    large = {"draft.model_name": roomy, "draft.kv_cache_gb": 8193 * 512 / 1e9}
    with Fleet(any_redis, roomy, **FLAGS | large) as fleet:
        fleet.add_worker("draft", **{"draft.prefix_cache": 0.5})
        fleet.add_worker("draft")
        assert kept() == [4096, 8192]
        for num_tokens in (1024, 2048):
            fleet.add_worker("target")
            wait_until(lambda num_tokens=num_tokens: kept() == [num_tokens, 4096])
