"""Qwen3.5 through a fleet: whatever happens to its state, the tokens are transformers'."""

import pytest

from specfleet_common.errors import FatalError
from specfleet_workers.engine.engine import Engine
from tests.support import models
from tests.support.fleet import Fleet, wait_until
from tests.support.scoring import prompt_of

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
FLAGS = {"draft.quantize": "none", "target.tree_rows": 8, "member_ttl_s": 2}


@pytest.fixture(scope="module", params=["qwen3_5_text", "qwen3_5_moe_text"])
def folder(request, tmp_path_factory):
    model = models.random_model(request.param, max_position_embeddings=1024)
    return models.save(model, tmp_path_factory.mktemp("recurrent"))


def expected(folder, prompt, count=GREEDY["max_tokens"]):
    return models.stock_greedy(folder, prompt, count, eos_token_id=-1)


def test_a_killed_target_changes_no_token(any_redis, folder, monkeypatch):
    run, prompt = Engine.run, prompt_of(45)
    deaths = [60, 100]  # the lengths at which a target dies

    def die_on_the_way(engine, chunks):
        if deaths and any(len(chunk.sequence.tokens) > deaths[0] for chunk in chunks):
            del deaths[0]
            raise FatalError("a segmentation fault")
        return run(engine, chunks)

    with Fleet(any_redis, folder, **FLAGS) as fleet:
        fleet.start()
        monkeypatch.setattr(Engine, "run", die_on_the_way)
        request_id = fleet.send(prompt_token_ids=prompt, **GREEDY | {"max_tokens": 80})
        target = fleet.target
        for _ in range(2):
            wait_until(lambda target=target: not target.thread.is_alive())
            target = fleet.add_worker("target")
        assert fleet.result(request_id)["token_ids"] == expected(folder, prompt, 80)
    assert not deaths


@pytest.mark.parametrize("kernel", ["auto", "portable"])
def test_a_later_turn_reads_only_its_new_tokens(any_redis, folder, kernel):
    with Fleet(any_redis, folder, **FLAGS | {"target.kernel": kernel}) as fleet:
        fleet.start(draft=folder)
        history = prompt_of(100)
        for turn in range(4):
            prompt = history + prompt_of(21, seed=turn + 1)
            result = fleet.generate(prompt_token_ids=prompt, **GREEDY)
            assert result["stats"]["cached_tokens"] == (len(history) - 1 if turn else 0)
            assert result["stats"]["accepted_tokens"] > 20
            assert result["token_ids"] == expected(folder, prompt)
            history = prompt + result["token_ids"]


def test_neither_chunks_nor_too_few_states_change_a_bit(any_redis, folder):
    requests = [
        {"prompt_token_ids": prompt_of(30 + 17 * n, seed=n), "logprobs": True, "prompt_logprobs": n}
        | GREEDY
        for n in range(5)
    ]
    runs = []
    for flags in ({}, {"target.prefill_chunk": 7, "target.kv_cache_gb": 0.0005}):
        with Fleet(any_redis, folder, **FLAGS | flags) as fleet:
            fleet.start(draft=folder)
            results = list(map(fleet.result, [fleet.send(**request) for request in requests * 2]))
        runs.append([(one["logprobs"], one["prompt_logprobs"]) for one in results])
    for request, result in zip(requests, results, strict=False):
        assert result["token_ids"] == expected(folder, request["prompt_token_ids"])
    if models.has_native_kernels():
        assert runs[0] == runs[1] == runs[0][:5] * 2
