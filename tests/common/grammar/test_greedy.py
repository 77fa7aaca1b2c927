"""Lark grammars that the lexer's greed would hang are joined into one terminal, and no others."""

import itertools
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from specfleet_common.grammar.constraint import Constraint, translate
from specfleet_common.grammar.greedy import without_greed

BYTES = LLTokenizer("byte", slices=[])
TERMINALS = "\nKEY: /[xy] */\nNUM: /[0-9]/"


def source_of(grammar):
    return translate(Constraint("grammar", "grammar", grammar))


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('start: KEY " = " NUM' + TERMINALS, "[xy] * = [0-9]"),
        ('?start: pair+\npair: KEY " =" NUM?' + TERMINALS, "([xy] * =[0-9]?)+"),
        ('start: ("x" | "y") /=+/ "=1"', "[xy]=+=1"),
    ],
)
def test_a_grammar_that_always_hangs_gets_the_texts_that_it_derives(grammar, pattern):
    matcher = LLMatcher(BYTES, without_greed(source_of(grammar)), log_level=0)
    num_matches = 0
    for length in range(7):
        for text in map("".join, itertools.product("x =1", repeat=length)):
            tokens = [*text.encode(), BYTES.eos_token]
            matches = matcher.validate_tokens(tokens) == len(tokens)
            assert matches == bool(re.fullmatch(pattern, text)), text
            num_matches += matches
    assert num_matches > 1


@pytest.mark.parametrize(
    "grammar",
    [
        'start: KEY "=" NUM' + TERMINALS,
        'start: /[a-z]+/ "a"',  # greedy, but each mask comes
        'start: /[0-9]+/ "1x"?',
        'start: "none" | KEY " = " NUM' + TERMINALS,  # one way is sound
        'start: KEY " = " (NUM | "(" start ")")' + TERMINALS,  # no terminal can recurse
        'start: KEY " = " %json {"type": "null"}' + TERMINALS,
        'root ::= [xy] " "* " = " [0-9]',
        'start: "a" |',
        "start: missing",
    ],
)
def test_any_other_grammar_is_left_as_it_is(grammar):
    assert without_greed(source := source_of(grammar)) == source
