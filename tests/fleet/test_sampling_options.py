"""Every sampling option through the fleet. `both` holds each answer to that of plain decoding."""

import pytest
import torch

from tests.support import models
from tests.support.fleet import Fleet

PROMPT = models.byte_level_tokenizer().encode("go go go")
GREEDY = {"prompt_token_ids": PROMPT, "temperature": 0, "max_tokens": 30}


@pytest.fixture(scope="module", params=["tiny", "fair", "useless"])
def fleet(request, any_redis, tiny):
    with Fleet(any_redis, tiny, steady_costs=True) as fleet:
        fleet.drafter_name = request.param
        yield fleet.start(request.getfixturevalue(request.param))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
@pytest.mark.parametrize("value", [1.5, -1.5])
def test_each_node_is_penalised_by_its_own_ancestors(fleet, tiny, name, value):
    def penalise(tokens, logits):
        counts = tokens[0, len(PROMPT) :].bincount(minlength=logits.shape[1])
        return logits - value * (counts if name == "frequency_penalty" else counts > 0)

    expected = models.stock_greedy(tiny, PROMPT, 30, logits_processor=[penalise])
    assert fleet.generate(**GREEDY, **{name: value})["token_ids"] == expected
    assert expected != models.stock_greedy(tiny, PROMPT, 30)


@pytest.mark.parametrize("penalty", [1.8, 0.6])
def test_repetition_penalty_equals_transformers(fleet, tiny, penalty):
    expected = models.stock_greedy(tiny, PROMPT, 30, repetition_penalty=penalty)
    assert fleet.generate(**GREEDY, repetition_penalty=penalty)["token_ids"] == expected


def test_all_options_at_once_equal_plain_decoding(fleet):
    options = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.05, "seed": 4}
    options |= {"presence_penalty": 0.5, "frequency_penalty": -0.3, "repetition_penalty": 1.2}
    result = fleet.both(**GREEDY | options, logit_bias={"70": 3, str(models.EOS): -100})
    assert len(result["token_ids"]) == 30


def test_a_biased_eos_follows_min_tokens(fleet):
    tokens = fleet.both(**GREEDY, min_tokens=10, logit_bias={str(models.EOS): 100})["token_ids"]
    assert tokens.index(models.EOS) == 10 == len(tokens) - 1


def test_logprobs_are_the_models_own_before_temperature(fleet, tiny):
    options = {"temperature": 0.5, "top_k": 2, "seed": 0, "max_tokens": 12}
    result = fleet.both(**GREEDY | options, logprobs=True, top_logprobs=3)
    for place, item in enumerate(result["logprobs"]):
        expected = models.stock_logits(tiny, PROMPT + result["token_ids"][:place]).log_softmax(0)
        assert item["logprob"] == pytest.approx(float(expected[item["token_id"]]), abs=1e-4)
        assert [top["token_id"] for top in item["top_logprobs"]] == expected.topk(
            3
        ).indices.tolist()
        assert bytes(item["bytes"]).decode(errors="replace") == item["token"]
    assert "logprobs" not in fleet.generate(**GREEDY).events[-1]


def test_rejection_accepts_an_equal_drafters_draws_and_keeps_to_top_k(fleet, tiny):
    options = {"temperature": 1, "top_k": 4, "seed": 0, "ignore_eos": True}
    result = fleet.generate(**GREEDY | options, verification="rejection")
    for place, token in enumerate(tokens := result["token_ids"]):
        assert token in models.stock_logits(tiny, PROMPT + tokens[:place]).topk(4).indices
    if fleet.drafter_name == "tiny":
        assert result["stats"]["accepted_tokens"] >= 15
    greedy = fleet.generate(**GREEDY, verification="rejection")
    assert greedy["token_ids"] == models.stock_greedy(tiny, PROMPT, 30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target_size", "draft_size"), [(320, 384), (384, 320), (280, 320), (320, 280)]
)
def test_padded_vocabularies_and_a_tokenizer_larger_than_the_model(
    any_redis, tmp_path, target_size, draft_size
):
    def resized(size):
        """The same model, whose padding would win if it could be chosen."""
        model, full = models.random_model(vocab_size=size), models.random_model(vocab_size=384)
        model.load_state_dict({k: v[:size] for k, v in full.state_dict().items()})
        model.lm_head.weight.data[300:] = 50 * torch.randn(max(0, size - 300), 64)
        return models.save(model, tmp_path / str(size))

    target, usable = resized(target_size), min(300, target_size)
    with Fleet(any_redis, target, steady_costs=True) as fleet:
        fleet.start(resized(draft_size))
        request = GREEDY | {"prompt_token_ids": [5, usable - 1], "repetition_penalty": 1.1}
        barred = list(range(usable, target_size)) or None
        result = fleet.both(**request)
        assert result["token_ids"] == models.stock_greedy(
            target, [5, usable - 1], 30, repetition_penalty=1.1, suppress_tokens=barred
        )
        assert result["stats"]["accepted_tokens"] > 0
        request |= {"temperature": 1.5, "seed": 0}
        assert max(fleet.both(**request, regex="[a-z ]{40}")["token_ids"]) < usable
        assert max(fleet.generate(**request, verification="rejection")["token_ids"]) < usable
        assert (
            "outside the model's vocabulary" in fleet.generate(prompt_token_ids=[usable])["message"]
        )
