"""Grammar states, the reasoning gate, and the traps in llguidance that they step around."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.model.reasoning import Reasoning
from tests.support import models
from tests.support.grammars import SCHEMAS, Grammars, allowed


@pytest.fixture(scope="module")
def grammars():
    return Grammars(models.byte_level_tokenizer())


@settings(max_examples=40)
@given(SCHEMAS, st.integers())
def test_a_mask_is_the_same_after_any_detour_as_on_a_fresh_matcher(grammars, schema, seed):
    """What `rollback` would sometimes get wrong."""
    pick, start = random.Random(seed).choice, grammars.start(schema)
    paths = [[]]
    for _ in range(40):
        path = pick(paths[-4:])
        if (token := pick(allowed(start.after_all(path)))) != grammars.eos:
            paths.append([*path, token])
    assert len(paths) > 1
    for path in paths:
        fresh = grammars.compiler.compile(start.spec.source)
        assert fresh.consume_tokens(path)
        assert start.after_all(path).mask == int.from_bytes(fresh.compute_bitmask(), "little")


def test_a_failed_matcher_does_not_look_finished(grammars):
    state = grammars.start("ab").after(grammars.encode("z")[0])
    assert (state.mask, state.forced) == (0, None)
    assert state.error


def test_a_constant_that_contains_a_special_token_is_plain_text(grammars):
    """On llguidance's own reading of the tokenizer, this compiles and then fails."""
    state, tokens = grammars.start({"const": "a<|im_end|>b"}), []
    while (token := state.forced) != grammars.eos:
        tokens.append(token)
        state = state.after(token)
    assert grammars.text(tokens) == '"a<|im_end|>b"'


def test_only_the_spelling_in_the_mask_is_allowed(grammars):
    state, letter = grammars.start("red green"), grammars.encode("r")[0]
    assert grammars.compiler.compile(state.spec.source).validate_tokens([letter]) == 1
    assert not state.allows(letter)
    assert state.forced == grammars.encode("red green")[0]


def test_a_finished_grammar_allows_eos_even_when_it_is_ignored(grammars):
    (a,) = grammars.encode("a")
    assert grammars.start("a{1,2}").after(a).allows(grammars.eos)
    state = grammars.start("a{1,2}", ignore_eos=True).after(a)
    assert (allowed(state), allowed(state.after(a))) == ([a], [grammars.eos])


def test_a_schema_cannot_choose_its_own_style(grammars):
    style = {"item_separator": ",", "whitespace_flexible": True}
    state, tokens = grammars.start({"const": [1, 2], "x-guidance": style}), []
    while (token := state.forced) != grammars.eos:
        tokens.append(token)
        state = state.after(token)
    assert grammars.text(tokens) == "[1, 2]"


def test_the_grammar_waits_for_a_reasoning_block(grammars):
    (a,), block = grammars.encode("a"), Reasoning(start=0, end=1)
    state = grammars.start("a", reasoning=block)
    assert (allowed(state), state.forced) == ([0, a], None)
    assert allowed(state.after(a)) == [grammars.eos]
    inside = state.after_all([0, 77, 0])
    assert allowed(inside) == [token for token in range(300) if token != grammars.eos]
    assert inside.respelling(a, []) == []
    assert inside.after(1).forced == a


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("q$a", "may open"),
        ("q$a< ", "open"),
        ("q$a<so far", "open"),
        ("q$a< > ", "past"),
        ("q<$a", "may open"),
        ("<x>more", "may open"),
    ],
)
def test_a_prompt_may_open_or_close_the_block(prompt, expected):
    block = Reasoning(ord("<"), ord(">"))
    found = block.after_prompt(list(prompt.encode()), [ord("$")], lambda token: bytes([token]))
    assert expected == ("past" if found is None else "open" if found.is_open else "may open")


def test_after_an_opening_bracket_closers_are_marked_and_every_value_stays_reachable():
    smol = Grammars(models.tokenizer_of("HuggingFaceTB/SmolLM2-135M-Instruct"))
    (bare,), (closer,), (quote,) = map(smol.encode, '[]"')
    start = smol.start({"type": "array", "items": {"type": "string"}}, is_fixed_json=True)
    assert allowed(start.after(bare)) == sorted([closer, quote])
    assert start.after(bare).closers == 1 << closer
    assert start.after_all([bare, quote, bare]).closers == 0  # inside a string
    for text in ("[]", '["a[]", "[", ""]', "[1, [], [[2]], {}]", '[{"a": []}, {"b": [{}]}]'):
        state = smol.start({"type": "array"}, is_fixed_json=True)
        for token in [*smol.encode(text), smol.eos]:
            assert state.allows(token), text
            state = state.after(token)
