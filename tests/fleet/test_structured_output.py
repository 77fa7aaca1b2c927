"""Grammars through the fleet. `both` holds each answer to that of plain masked decoding."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import models
from tests.support.fleet import PLAIN, Fleet
from tests.support.grammars import SCHEMAS, as_format

TOKENIZER = models.byte_level_tokenizer([*models.CORPUS[:2], '", ", ", ": ": ": {" {" {"'])
OTHER_EOS = 0
ASK = {"prompt": "the fox", "seed": 1}
DIGITS = "0123456789" * 4


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


CITY = record(
    name={"type": "string", "maxLength": 6},
    population={"type": "integer", "maximum": 99, "minimum": 0},
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def make(seed):
        model = models.random_model(
            seed=seed, eos_token_id=[models.EOS, OTHER_EOS], max_position_embeddings=512
        )
        return models.save(model, tmp_path_factory.mktemp("model"), TOKENIZER)

    return {"target": make(0), "useless": make(1), None: None}


@pytest.fixture(scope="module", params=["target", "useless", None])
def fleet(request, any_redis, folders):
    flags = {"steady_costs": True, "orchestrator.max_jump_tokens": 16}
    with Fleet(any_redis, folders["target"], **flags) as fleet:
        fleet.has_good_drafter = request.param == "target"
        yield fleet.start(folders[request.param])


def value_of(fleet, schema, **options):
    result = fleet.both(**ASK | options, response_format=as_format(schema))
    assert result["finish_reason"] == "stop"
    jsonschema.validate(value := json.loads(result["text"]), schema)
    return value, result


@pytest.mark.slow
def test_forced_text_needs_no_pass_and_keeps_to_max_tokens_and_stops(fleet):
    for count in range(1, 11):
        result = fleet.both(**ASK, regex=DIGITS, max_tokens=count)
        assert (result["text"], result["finish_reason"]) == (DIGITS[:count], "length")
        stats = result["stats"]
        assert (stats["target_passes"], stats["forced_tokens"], stats["jumps"]) == (0, count, 1)
    result = fleet.both(**ASK, regex=DIGITS, stop="56")
    assert (result["text"], result["stats"]["forced_tokens"]) == ("01234", 7)
    assert result["usage"]["prompt_tokens"] == len(TOKENIZER.encode(ASK["prompt"]))
    assert [len(piece) for piece in fleet.both(**ASK, regex=DIGITS).pieces][:3] == [16, 16, 8]


@pytest.mark.parametrize("temperature", [0, 1])
def test_exact_equals_plain_with_the_same_logprobs(fleet, temperature):
    _, result = value_of(fleet, CITY, temperature=temperature, logprobs=True, top_logprobs=3)
    stats, logprobs = result["stats"], result["logprobs"]
    certain = [item for item in logprobs if len(item["top_logprobs"]) == 1]
    assert 10 < stats["forced_tokens"] <= len(certain)
    assert {item["logprob"] for item in certain} == {0}
    assert stats["target_passes"] + stats["accepted_tokens"] + stats["forced_tokens"] == len(
        logprobs
    )


@pytest.mark.slow
def test_forced_text_is_grafted_under_a_good_draft(fleet):
    result = fleet.both(**ASK, regex="([0-9]{2}:;:){12}", temperature=0)
    assert result["stats"]["grafting_rounds"] > 0 or not fleet.has_good_drafter
    assert result["stats"]["forced_tokens"] >= 24  # the first of each three may be a bonus
    off = fleet.both(**ASK, regex="([0-9]{2}:;:){12}", temperature=0, jump_forward="off")
    assert off["stats"]["forced_tokens"] == off["stats"]["grafting_rounds"] == 0


@pytest.mark.parametrize("seed", range(4))
def test_optional_keys_that_share_a_start(fleet, seed):
    schema = record(orderId={"type": "boolean"}, orderName={"type": "null"}) | {"required": []}
    assert value_of(fleet, schema, seed=seed)[0].keys() <= {"orderId", "orderName"}


def test_values_that_share_a_first_byte(fleet):
    value, result = value_of(fleet, {"enum": ["é", "è"]})
    assert value in ("é", "è")
    assert result["stats"]["skips"] == {"partial_character": 1}


@pytest.mark.parametrize("style", ["fixed", "flexible"])
@pytest.mark.slow
def test_whitespace_cannot_run_on(fleet, style):
    bias = {str(TOKENIZER.encode(space)[0]): 100 for space in " \n\t"}
    value_of(fleet, record(ok={"type": "boolean"}), logit_bias=bias, json_whitespace=style)


def test_either_eos_ends_free_text(fleet):
    for eos in (models.EOS, OTHER_EOS):
        result = fleet.both(**ASK, min_tokens=2, logit_bias={str(eos): 100})
        assert (result["token_ids"][2:], result["finish_reason"]) == ([eos], "stop")


def test_neither_eos_can_cut_an_object_short(fleet):
    value_of(fleet, CITY, logit_bias={str(models.EOS): 100, str(OTHER_EOS): 100})
    for eos in (models.EOS, OTHER_EOS):
        result = fleet.both(**ASK, regex="a{1,3}", logit_bias={str(eos): 100})
        assert (result["text"], result["token_ids"][-1], result["finish_reason"]) == (
            "a",
            eos,
            "stop",
        )


@pytest.mark.parametrize("options", [{"min_tokens": 64}, {"ignore_eos": True}])
def test_a_finished_grammar_ends_whatever_else_was_asked(fleet, options):
    assert value_of(fleet, {"type": "boolean"}, **options)[1]["text"] in ("true", "false")


def test_properties_come_in_the_schemas_order(fleet):
    value, result = value_of(fleet, record(z={"const": 1}, a={"const": [1, 2]}))
    assert (list(value), result["text"]) == (["z", "a"], '{"z": 1, "a": [1, 2]}')


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ['say "yes"', "nö"]}, 'say "yes"|nö'),
        ({"regex": r"[a-c]{3}-\d"}, r"[a-c]{3}-\d"),
        ({"grammar": 'start: "(" start ")" | /[0-9]/'}, r"\(*[0-9]\)*"),
        ({"grammar": 'root ::= "x" [0-9] [0-9]?'}, "x[0-9]{1,2}"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 20}, r"\{.*"),
        ({"response_format": as_format({"const": "a<|im_end|>b"})}, r'"a<\|im_end\|>b"'),
    ],
)
def test_each_kind_of_constraint(fleet, constraint, pattern):
    assert re.fullmatch(pattern, fleet.both(**ASK, **constraint)["text"], re.DOTALL)


def test_respell_stays_in_the_grammar_and_counts_what_it_replaced(fleet):
    (quote,), (joined,) = TOKENIZER.encode('"'), TOKENIZER.encode('",')
    request = ASK | {"response_format": as_format(CITY), "logit_bias": {str(quote): 100}}
    exact, respelt = fleet.both(**request), fleet.generate(**request, jump_forward="respell")
    jsonschema.validate(json.loads(respelt["text"]), CITY)
    assert joined in respelt["token_ids"]
    assert joined not in exact["token_ids"]
    assert respelt["stats"]["rolled_back_tokens"] > exact["stats"]["rolled_back_tokens"] == 0


@pytest.mark.slow
@settings(max_examples=6)
@given(SCHEMAS, st.integers(0, 99))
def test_any_schema_gives_a_valid_value_under_both_rules(fleet, schema, seed):
    value_of(fleet, schema, seed=seed)
    result = fleet.generate(**ASK, response_format=as_format(schema), verification="rejection")
    jsonschema.validate(json.loads(result["text"]), schema)


def test_a_grammar_that_fails_on_the_way_ends_in_an_error(any_redis, tmp_path):
    """It forces a token that the tokenizer has and the model lacks."""
    (missing,) = TOKENIZER.encode(" green")
    with Fleet(
        any_redis, models.save(models.random_model(vocab_size=missing), tmp_path, TOKENIZER)
    ) as fleet:
        fleet.start()
        for options in ({}, PLAIN):
            result = fleet.generate(prompt="a", regex="[0-9] green", **options)
            assert (result["type"], len(result.pieces)) == ("error", 1)
            assert result["message"].startswith("regex: the grammar cannot go on")
