"""Compiling for a tokenizer, and the cache."""

import pytest

from specfleet_common.errors import RequestError
from specfleet_common.grammar import compiler as module
from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import Constraint, translate
from tests.support.models import EOS, SPECIALS, byte_level_tokenizer, word_marker_tokenizer


def only(text):
    return translate(Constraint("choice", "choice", [text]))


def follow(matcher):
    """The lowest allowed token at each step, up to EOS."""
    tokens = []
    while not (mask := matcher.compute_logit_bias())[EOS]:
        tokens.append(mask.index(max(mask)))
        matcher.consume_token(tokens[-1])
    assert not matcher.is_error()
    return tokens


@pytest.fixture
def compiler():
    return GrammarCompiler(byte_level_tokenizer(), 300, [EOS])


@pytest.fixture
def built(monkeypatch):
    """The sources that reached llguidance."""
    sources, build = [], module.LLMatcher

    def recording(tokenizer, source, **options):
        sources.append(source)
        return build(tokenizer, source, **options)

    monkeypatch.setattr(module, "LLMatcher", recording)
    return sources


@pytest.mark.parametrize("make", [byte_level_tokenizer, word_marker_tokenizer])
@pytest.mark.parametrize("text", ["a red bag", "é😀 a", "a<|im_end|>b<|endoftext|>"])
def test_forced_text_is_spelled_in_plain_tokens(make, text):
    tokenizer = make()
    tokens = follow(GrammarCompiler(tokenizer, len(tokenizer), [EOS]).compile(only(text)))
    assert tokenizer.decode(tokens) == text
    assert min(tokens) >= len(SPECIALS)


@pytest.mark.parametrize("make", [byte_level_tokenizer, word_marker_tokenizer])
def test_added_web_tags_are_text_and_other_added_markup_is_not(make):
    tokenizer = make()
    tokenizer.add_tokens(added := ["<think>", "<table>", "[THINK]", "</b>", "zebra"])
    compiler = GrammarCompiler(tokenizer, len(tokenizer), [EOS])
    ids = tokenizer.convert_tokens_to_ids(added)
    mask = compiler.compile("start: /.+/").compute_logit_bias()
    assert [bool(mask[token]) for token in ids] == [False, True, False, True, True]
    assert compiler.tokenizer.decode_str([ids[1], ids[4], ids[3]]) == "<table>zebra</b>"
    assert tokenizer.decode(follow(compiler.compile(only("a<table>zebra")))) == "a<table>zebra"


@pytest.mark.parametrize("vocab_size", [280, 320])
def test_masks_cover_both_the_model_and_the_tokenizer(vocab_size):
    tokenizer = byte_level_tokenizer()
    matcher = GrammarCompiler(tokenizer, vocab_size, [EOS]).compile("start: /.+/")
    mask = matcher.compute_logit_bias()
    assert len(mask) == max(vocab_size, len(tokenizer))
    assert not any(mask[len(tokenizer) :])


def test_a_finished_grammar_allows_every_eos_token():
    matcher = GrammarCompiler(byte_level_tokenizer(), 300, [EOS, 0]).compile(only("a"))
    follow(matcher)
    assert [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias] == [0, EOS]


def test_a_model_that_cannot_be_constrained_fails_at_the_first_grammar():
    for tokenizer, eos, words in (byte_level_tokenizer(), [], "end-of"), (object(), [EOS], "read"):
        compiler = GrammarCompiler(tokenizer, 300, eos)
        with pytest.raises(RequestError, match=f"^regex: .*{words}"):
            compiler.compile(only("a"), "regex")


def test_a_cached_grammar_starts_afresh(compiler, built):
    assert follow(compiler.compile(only("ab"))) == follow(compiler.compile(only("ab"))) != []
    assert built == [only("ab")]
