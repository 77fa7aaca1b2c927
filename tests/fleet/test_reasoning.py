"""The reasoning gate, with a model that says a set text."""

import json

import pytest

from tests.support import models
from tests.support.fleet import Fleet
from tests.support.grammars import as_format

TOKENIZER = models.byte_level_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>"])
TOKENIZER.chat_template = (
    "{{ messages[0].content }}{% if opened %}<think>{% endif %}"
    "{% if enable_thinking is false %}<think>\n</think>{% endif %}"
)
SCRIPT = TOKENIZER.encode("Q:<think>red green blue</think>lazy dog")
SCHEMA = as_format({"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"]})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {
        "same": models.scripted_model(SCRIPT, vocab_size=302),
        "useless": models.random_model(vocab_size=302),
    }
    return {k: models.save(v, tmp_path_factory.mktemp(k), TOKENIZER) for k, v in made.items()}


@pytest.fixture(scope="module", params=["same", "useless"])
def fleet(request, any_redis, folders):
    with Fleet(any_redis, folders["same"], steady_costs=True) as fleet:
        yield fleet.start(folders[request.param])


def ask(fleet, variables, **options):
    messages = [{"role": "user", "content": "Q:"}]
    return fleet.both(messages=messages, chat_template_kwargs=variables, temperature=0, **options)


@pytest.mark.parametrize(
    ("variables", "reasoning"),
    [
        ({}, "red green blue"),
        ({"opened": True}, "red green blue"),
        ({"enable_thinking": False}, None),
    ],
)
def test_the_grammar_starts_right_after_the_block(fleet, variables, reasoning):
    result = ask(fleet, variables, response_format=SCHEMA)
    num_thought = result["token_ids"].index(TOKENIZER.encode("</think>")[0]) + 1 if reasoning else 0
    assert result["stats"]["reasoning_tokens"] == num_thought
    assert result.events[-1].get("reasoning") == reasoning
    assert (json.loads(result["text"]), result["finish_reason"]) == ({"ok": 1}, "stop")
    # None is inside the block, and after one the first is a choice, since a blank line may come.
    # One of the others, or EOS, may come as the last pass's bonus.
    num_fixed = len(TOKENIZER.encode('{"ok": 1}')) - bool(reasoning)
    assert result["stats"]["forced_tokens"] - num_fixed in (0, 1)


def test_eos_cannot_end_the_answer_inside_the_block(fleet):
    result = ask(fleet, {}, response_format=SCHEMA, logit_bias={str(models.EOS): 100})
    assert json.loads(result["text"]) == {"ok": 1}


def test_reasoning_comes_apart_in_a_chat_and_stays_in_a_raw_completion(fleet):
    result = ask(fleet, {}, stop="green")
    assert (result["reasoning"], result["text"]) == ("red green blue", "lazy dog")
    raw = fleet.both(prompt="Q:", temperature=0)
    assert raw["text"] == "<think>red green blue</think>lazy dog"
