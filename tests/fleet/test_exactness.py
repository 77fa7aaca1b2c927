"""Speculation changes speed, never the answer."""

import pytest

from tests.support import models
from tests.support.fleet import PLAIN, Fleet

PROMPT = list(range(20, 29))
GREEDY = {"prompt_token_ids": PROMPT, "temperature": 0, "max_tokens": 40}
SEEDED = [
    {"prompt": "red green", "max_tokens": 30, "ignore_eos": True} | options
    for options in (
        {"seed": 0},
        {"seed": 42, "temperature": 1},
        {"seed": -3, "temperature": 0.7, "top_k": 20},
        {"seed": 7, "temperature": 1.3, "top_p": 0.8},
    )
]


@pytest.fixture(scope="module", params=["tiny", "fair", "useless", None])
def drafter(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(request, redis_url, tiny, drafter):
    flags = {"target.prefill_chunk": 16, "draft.prefill_chunk": 16}
    if drafter == "tiny":  # the target itself, which should always be right
        flags["draft.quantize"] = "none"
    if redis_url == request.getfixturevalue("fake_redis"):  # so that both policies are run
        flags["target.tree_rows"] = 256
    with Fleet(redis_url, tiny, steady_costs=True, **flags) as fleet:
        yield fleet.start(drafter and request.getfixturevalue(drafter))


@pytest.fixture(scope="module")
def reference(tiny):
    tokens = models.stock_greedy(tiny, PROMPT, 40)
    assert len(tokens) == 40
    return tokens


@pytest.fixture(scope="module")
def plain_samples(any_redis, tiny):
    with Fleet(any_redis, tiny) as fleet:
        fleet.start()
        samples = [fleet.generate(**request | PLAIN)["token_ids"] for request in SEEDED]
    assert len(set(map(tuple, samples))) == len(SEEDED)
    return samples


def test_greedy_output_equals_transformers(fleet, drafter, tiny, reference):
    result = fleet.generate(**GREEDY)
    assert (result["token_ids"], result["finish_reason"]) == (reference, "length")
    assert result["usage"] == {"prompt_tokens": 9, "completion_tokens": 40, "total_tokens": 49}
    stats = result["stats"]
    assert stats["target_passes"] + stats["accepted_tokens"] == 40
    assert stats["drafted_tokens"] > 0  # by lookup, if there is no drafter
    assert stats["accepted_tokens"] >= {"tiny": 20, "fair": 8}.get(drafter, 0)


def test_speculation_off_asks_no_drafter(fleet, reference):
    result = fleet.generate(**GREEDY, speculation="off", jump_forward="off")
    assert result["token_ids"] == reference
    assert (result["stats"]["target_passes"], result["stats"]["drafted_tokens"]) == (40, 0)


def test_a_chat_equals_transformers(fleet, tiny):
    tokenizer, messages = models.tokenizer_of(tiny), [{"role": "user", "content": "the fox " * 9}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = models.stock_greedy(tiny, prompt, 20)
    result = fleet.generate(messages=messages, temperature=0, max_tokens=20)
    assert result["token_ids"] == expected
    text = tokenizer.decode(expected, skip_special_tokens=True)
    assert result["text"].rstrip("\ufffd") == text.rstrip("\ufffd")


@pytest.mark.slow
def test_a_seed_gives_the_same_tokens_alone_and_among_others(fleet, drafter, plain_samples):
    alone = [fleet.generate(**request) for request in SEEDED]
    assert [result["token_ids"] for result in alone] == plain_samples
    if drafter == "tiny":  # it guesses with the target's own noise
        assert sum(result["stats"]["accepted_tokens"] for result in alone) > 60
    others = [{"prompt_token_ids": [n + 3] * (3 * n + 1), "max_tokens": 12} for n in range(16)]
    ids = [fleet.send(**request) for request in [*others[:8], *SEEDED, *others[8:]]]
    results = [fleet.result(request_id) for request_id in ids]
    assert [result["token_ids"] for result in results[8:12]] == plain_samples
    assert all(result["type"] == "done" for result in results)


@pytest.mark.slow
def test_each_token_in_turn_as_the_stop_token(fleet, tiny, reference):
    for token in reference[:12]:
        expected = reference[: reference.index(token) + 1]
        result = fleet.generate(**GREEDY, stop_token_ids=[token])
        assert (result["token_ids"], result["finish_reason"]) == (expected, "stop")
        text = models.tokenizer_of(tiny).decode(expected[:-1], skip_special_tokens=True)
        assert result["text"].rstrip("\ufffd") == text.rstrip("\ufffd")
        assert result["usage"]["total_tokens"] == len(PROMPT) + len(expected)
        # Each pass adds a bonus, except a last one whose path held the stop.
        stats = result["stats"]
        assert stats["target_passes"] + stats["accepted_tokens"] - len(expected) in (0, 1)


def test_a_stop_inside_a_run_beats_max_tokens_until_max_tokens_comes_first(fleet, reference):
    assert reference[2] not in reference[:2]
    for max_tokens, length, reason in [(5, 3, "stop"), (3, 3, "stop"), (2, 2, "length")]:
        result = fleet.generate(
            **GREEDY | {"max_tokens": max_tokens}, stop_token_ids=[reference[2]]
        )
        assert (result["token_ids"], result["finish_reason"]) == (reference[:length], reason)


@pytest.mark.slow
def test_min_tokens_bars_the_stop_token_as_in_transformers(fleet, tiny, reference):
    ends = [models.EOS, reference[2]]
    expected = models.stock_greedy(tiny, PROMPT, 40, min_new_tokens=10, eos_token_id=ends)
    result = fleet.generate(**GREEDY, min_tokens=10, stop_token_ids=[reference[2]])
    assert result["token_ids"] == expected != reference[: len(expected)]
