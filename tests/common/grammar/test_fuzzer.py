"""The grammar fuzzer's own judges, which must be able to fail."""

import itertools
import random
import re

import pytest

from chaos.grammars.cases import Case
from chaos.grammars.rules import Part, derives, draw_part, spell
from chaos.grammars.schemas import is_valid
from chaos.grammars.verdict import judge
from chaos.stage import BrokenPromiseError

TEXTS = ["".join(text) for size in range(4) for text in itertools.product("ab 1(", repeat=size)]


def test_a_rule_derives_what_its_regex_matches():
    num_matches = 0
    for seed in range(60):
        part = draw_part(random.Random(seed), 3)
        matching = [text for text in TEXTS if re.fullmatch(spell(part, "regex"), text)]
        assert [text for text in TEXTS if derives({"root": part}, text)] == matching
        num_matches += len(matching)
    assert num_matches > 100


def test_rules_may_recurse_on_the_left():
    more = Part("sequence", parts=(Part("rule", "root"), Part("text", "b")))
    rules = {"root": Part("choice", parts=(more, Part("text", "a")))}
    assert [text for text in TEXTS if derives(rules, text)] == ["a", "ab", "abb"]


def test_decimals_are_exact():
    assert [is_valid({"multipleOf": 0.01}, text) for text in ("19.99", "19.995")] == [True, False]


@pytest.mark.parametrize(
    "last",
    [
        {"type": "done", "finish_reason": "stop", "text": "b"},
        {"type": "error", "code": "internal", "message": "regex: failed"},
        {"type": "error", "code": "too_large", "message": "it names no field"},
    ],
)
def test_a_wrong_ending_is_a_broken_promise(last):
    with pytest.raises(BrokenPromiseError):
        judge(Case("regex", "ordinary", "a", lambda text: text == "a"), last)
