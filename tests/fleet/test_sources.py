"""Every source of guesses, alone and beside a drafter, leaves the answer alone."""

import json
from typing import get_args

import pytest

from specfleet_common.drafting.sources import Source
from tests.support import models
from tests.support.fleet import PLAIN, Fleet

# A random model writes text only if it is kept to tokens that are text.
LETTERS = {str(token): 12 for token in range(68, 90)}
ASK = {"prompt": "red green", "max_tokens": 70, "ignore_eos": True, "logit_bias": LETTERS}
WAYS = {
    "greedy": ASK | {"temperature": 0},
    "seeded": ASK | {"seed": 3},
    "grammar": ASK | {"seed": 4, "regex": "([a-z]{9}: the quick [0-9], ){9}", "logit_bias": {}},
}
slow = pytest.mark.slow


@pytest.fixture(scope="module", params=[None, pytest.param("fair", marks=slow)])
def fleet(request, any_redis, tiny):
    flags = {"target.tree_rows": 8, "orchestrator.draft_timeout_s": 60}
    with Fleet(any_redis, tiny, **flags) as fleet:
        fleet.has_drafter = bool(request.param)
        yield fleet.start(request.param and request.getfixturevalue(request.param))


def same_as(plain, result):
    """Gives the result's `accepted_by`, once it has the plain one's tokens."""
    assert result["token_ids"] == plain["token_ids"]
    stats = result["stats"]
    assert list(stats["accepted_by"]) == list(get_args(Source))
    assert sum(stats["accepted_by"].values()) == stats["accepted_tokens"]
    return stats["accepted_by"]


def details(result):
    counts = result["usage"]["completion_tokens_details"]
    return counts["accepted_prediction_tokens"], counts["rejected_prediction_tokens"]


@slow
@pytest.mark.parametrize("way", WAYS)
def test_a_right_an_edited_and_a_useless_prediction(fleet, tiny, way):
    plain = fleet.generate(**WAYS[way] | PLAIN)
    text = plain["text"]
    texts = text, f"{text[:30]} XY\n{text[36:]}", "0123 4567 " * 9
    right, edited, useless = (fleet.generate(**WAYS[way], prediction=one) for one in texts)
    assert same_as(plain, right)["prediction"] > 15
    spans = fleet.spans.get_finished_spans()
    assert any(span.attributes.get("specfleet.accepted_by.prediction") for span in spans)
    assert same_as(plain, edited)["prediction"] > 10
    assert (same_as(plain, useless)["model"] > 0) == fleet.has_drafter
    assert details(right) == (len(models.tokenizer_of(tiny).encode(text)), 0)
    assert details(edited)[0] > details(edited)[1] > 0 == details(useless)[0]
    unhurried = fleet.generate(**WAYS[way] | PLAIN, prediction=texts[1])
    assert (details(unhurried), unhurried["stats"]["drafted_tokens"]) == (details(edited), 0)
    assert "completion_tokens_details" not in plain["usage"]


@slow
@pytest.mark.parametrize("way", WAYS)
def test_memory_alone_and_with_a_prediction(fleet, way):
    request = WAYS[way] | {"cache_salt": way}
    plain = fleet.generate(**WAYS[way] | PLAIN)
    same_as(plain, fleet.generate(**request))
    assert same_as(plain, fleet.generate(**request))["memory"] > 10
    both = same_as(plain, fleet.generate(**request, prediction=plain["text"][:40]))
    assert both["memory"] > 0
    assert both["prediction"] > 0


@slow
@pytest.mark.parametrize("way", WAYS)
def test_lookup(fleet, way):
    request = WAYS[way] | {"logit_bias": {"70": 100, "71": 99}}  # so that it repeats itself
    by_source = same_as(fleet.generate(**request | PLAIN), fleet.generate(**request))
    assert by_source["model" if fleet.has_drafter else "lookup"] > 0


@slow
def test_rejection_takes_a_prediction_beside_the_drafters_draws(fleet):
    request = ASK | {"seed": 1, "top_k": 1, "verification": "rejection"}  # which has one answer
    plain = fleet.generate(**request | PLAIN)
    assert same_as(plain, fleet.generate(**request, prediction=plain["text"]))["prediction"] > 0


def test_a_flat_entry_takes_the_object_and_leaves_other_json_as_text(fleet, tiny):
    def size(prediction):
        return sum(
            details(fleet.result(fleet.add(prompt="a", max_tokens=1, prediction=prediction)))
        )

    encode = models.tokenizer_of(tiny).encode
    assert size(json.dumps({"type": "content", "content": "red"})) == len(encode("red"))
    assert size('{"content": "red"}') == len(encode('{"content": "red"}'))
    assert size(models.SPECIALS[models.EOS]) > 1


@slow
def test_only_the_start_of_a_huge_prediction_is_used(fleet):
    plain = fleet.generate(**WAYS["greedy"] | PLAIN)
    result = fleet.generate(**WAYS["greedy"], prediction=plain["text"] + "0 1\n" * 10**6)
    assert same_as(plain, result)["prediction"] > 15
    assert 2**17 < sum(details(result)) <= 2**18


@slow
@pytest.mark.parametrize("source", ["prediction", "memory", "lookup"])
@pytest.mark.parametrize("bound", [None, 23])
def test_a_long_match_gets_a_long_chain_unless_the_operator_bounds_trees(
    any_redis, roomy, source, bound
):
    flags = {"target.tree_rows": 8, "orchestrator.max_tree_nodes": bound}
    flags["orchestrator.lookup"] = source == "lookup"
    request = {"prompt": "red", "temperature": 0, "max_tokens": 300, "ignore_eos": True}
    request |= {"logit_bias": {"70": 100}, "cache_salt": "kept" * (source == "memory")}
    with Fleet(any_redis, roomy, **flags) as fleet:
        first = fleet.start().generate(**request)
        result = fleet.generate(**request, prediction=first["text"] * (source == "prediction"))
    assert same_as(first, result)[source] > 200
    longest = max(len(json.loads(event["token_ids"])) for event in result.events[1:-1])
    assert longest == 24 if bound else longest > 48
