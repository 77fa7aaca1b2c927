"""Strings that stand outside JSON are held to their keywords as those within it are."""

import re
from functools import cache
from random import Random

import jsonschema
import pytest

from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import source_of, styled_schema
from specfleet_common.grammar.schema.formats import FORMAT_PATTERNS, FORMATS
from specfleet_orchestrator.prompt.calls.unquoted import string_terminal
from tests.support.models import EOS, byte_level_tokenizer

EXAMPLES = {
    "duration": ["P1Y2M3DT4H5M6S", "PT5M", "P2W"],
    "email": ["a.b+c@example.com"],
    "ipv4": ["192.168.0.255"],
    "ipv6": ["::", "fe80::1", "1:2:3:4:5:6:7:8"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "uri": ["https://me@example.com:80/a%20b/?q=1&r=/#top", "mailto:a@b.c", "file:///tmp"],
}


@cache
def compiler():
    return GrammarCompiler(byte_level_tokenizer(), 300, [EOS])


def matcher_for(**keywords):
    (schema,) = styled_schema({"type": "string"} | keywords, "fixed")["$defs"].values()
    return compiler().compile(
        source_of({"lark_grammar": f"start: S\nS: {string_terminal(schema)}"})
    )


def takes(matcher, text):
    tokens = [*compiler().tokenizer.tokenize_str(text), EOS]
    return matcher.validate_tokens(tokens) == len(tokens)


@pytest.mark.parametrize("pattern", ["b", "^a", "a$|^b/", r"^[^/|\]]+$", "^(a|b)c", r"\$\^"])
def test_a_pattern_may_match_anywhere_unless_it_is_anchored(pattern):
    matcher = matcher_for(pattern=pattern)
    for text in ("a", "abc", "b/a", "b/c", "ca", "ac\nd", "a|", "]", "a$^b", "d"):
        assert takes(matcher, text) == bool(re.search(pattern, text)), text


def test_a_length_counts_characters():
    matcher = matcher_for(minLength=2, maxLength=3)
    assert [takes(matcher, "歪" * n) for n in range(5)] == [False, False, True, True, False]


def test_each_format_that_is_left_to_llguidance_has_a_pattern():
    assert {name for name, schema in FORMATS.items() if "format" in schema} == set(FORMAT_PATTERNS)


@pytest.mark.parametrize("name", FORMAT_PATTERNS)
def test_a_format_takes_usual_values_and_gives_only_valid_ones(name):
    start, random = matcher_for(format=name), Random(0)
    assert all(takes(start, text) for text in EXAMPLES[name])
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    in_json = compiler().compile(source_of({"json_schema": {"type": "string", "format": name}}))
    for _ in range(10):
        matcher, tokens = start.deep_copy(), []
        while not matcher.is_stopped() and (not matcher.is_accepting() or random.random() < 0.8):
            bias = matcher.compute_logit_bias()
            tokens.append(random.choice([token for token, allowed in enumerate(bias) if allowed]))
            matcher.consume_token(tokens[-1])
        text = compiler().tokenizer.decode_str([token for token in tokens if token != EOS])
        assert checker.conforms(text, name)
        assert name in checker.checkers or takes(in_json, f'"{text}"')
