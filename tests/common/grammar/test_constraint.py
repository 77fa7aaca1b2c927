"""Choices, regexes, and Lark and GBNF grammars."""

import itertools
import re
from functools import cache

import pytest

from specfleet_common.errors import RequestError
from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import MAX_GRAMMAR_BYTES, Constraint, translate
from tests.support.models import EOS, byte_level_tokenizer


@cache
def compiler():
    return GrammarCompiler(byte_level_tokenizer(), 300, [EOS])


def accepted(kind, value, texts):
    source = translate(Constraint(kind, kind, value))
    found = []
    for text in texts:
        matcher = compiler().compile(source, kind)
        if (
            matcher.consume_tokens(compiler().tokenizer.tokenize_str(text))
            and matcher.is_accepting()
        ):
            found.append(text)
    return found


def test_choices_stay_text():
    choices = ['say "a"', "a\\b", "😀", "", "a.*", "a", "a\n\x00\x7f", "<|im_end|>"]
    assert accepted("choice", choices * 2, [*choices, "ab", "aa", "say"]) == choices
    assert accepted("choice", [""], ["", "a"]) == [""]


@pytest.mark.parametrize("regex", ["a|b1", r"^\d+$", "a/?b*", "", r"\w{2}", "[^a]", "(?i)A+"])
def test_a_regex_matches_the_whole_output(regex):
    texts = ["".join(t) for n in range(4) for t in itertools.product("ab1/\u0663", repeat=n)]
    expected = [text for text in texts if re.fullmatch(regex, text, re.ASCII)]
    assert accepted("regex", regex, texts) == expected != []


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: a\na: "(" a ")"  // or\n  | "x"', "((x))", "(x"),
        ('start: "[" (start ("," start)*)? "]"', "[[],[]]", "[,]"),
        ('start: "::=" /<a>/', "::=<a>", "::="),
        ('start: "a=" %json {"oneOf": [{"const": [1, 2]}, {"type": "null"}]}', "a=[1, 2]", "a=1"),
        ('# pairs\nroot ::= "(" root ")" | ""', "(())", "(()"),
        ('root ::= "x" ([0-9]+)? ("ab"{2}){1,2}', "x12abab", "x12ab"),
        ('root ::= start "a"\nstart ::= [a-z]+', "ba", "ab"),
        (r'root ::= "\u00e9\x41" [\u4e00-\u9fff] .', "éA中\n", "éAa\n"),
    ],
)
def test_lark_and_gbnf_are_told_apart(grammar, good, bad):
    assert accepted("grammar", grammar, [good, bad]) == [good]


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("choice", [], "one or more strings"),
        ("choice", ["a", 1], "one or more strings"),
        ("regex", "a(b", "unclosed group at character 2"),
        ("regex", "a\\", "backslash"),
        ("regex", "(?=a)", "look-around"),
        ("regex", r"[^\s\S]", "unsatisfiable"),
        ("grammar", "", "no start rule"),
        ("grammar", "start: a\na:  b", "line 2, column 5"),
        ("grammar", 'start: "a" | a\na: ("x" a)+', "rule 'a' is unsatisfiable"),
        ("grammar", 'start: "a" <|im_end|>', "special token"),
        ("grammar", '\nstart: %json {"$ref": "x"}', "line 2: '$ref'"),
        ("grammar", 'root ::= "a"\nb ::= )', "line 2"),
        ("grammar", "root ::= other", "'other' not found"),
        ("grammar", 'a ::= "a"', "'root'"),
        ("grammar", 'root ::= "a" root', "'root' is unsatisfiable"),
    ],
)
def test_a_bad_constraint_is_refused_in_one_line(kind, value, words):
    with pytest.raises(RequestError) as caught:
        accepted(kind, value, [""])
    message = str(caught.value)
    assert caught.value.code == "invalid_request"
    assert message.startswith(f"{kind}: ")
    assert words in message
    assert "\n" not in message


def chain(length, depth):
    rules = (f"A{n}: " + '("x" ' * depth + f"A{n + 1}" + ")?" * depth for n in range(length))
    return "\n".join(["start: A0", *rules, f'A{length}: "x"'])


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("regex", lambda: "a" * (MAX_GRAMMAR_BYTES + 1)),
        ("grammar", lambda: re.sub(r"(?<=\d): (A\d+)", r": \1 \1", chain(40, 0))),
        ("grammar", lambda: chain(3000, 0)),
        ("grammar", lambda: chain(2000, 0).replace(": ", " ::= ").replace("start ::=", "root ::=")),
        ("grammar", lambda: "start: " + "(" * 5000 + '"a"' + ")" * 5000),
        ("grammar", lambda: "root ::= " + "(" * 5000 + '"a"' + ")" * 5000),
    ],
)
def test_an_oversized_constraint_is_too_large(kind, build):
    with pytest.raises(RequestError) as caught:
        accepted(kind, build(), [""])
    assert caught.value.code == "too_large"
