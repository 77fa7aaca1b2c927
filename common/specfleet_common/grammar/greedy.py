"""Serves a Lark grammar without recursion that the greed of llguidance's lexer would hang.

A terminal takes all the text that it can. In `start: /[xy] */ " = "` the first takes every space,
so the second never begins. A space is then all that can follow, and llguidance, which looks for
the end of that forced text, never returns. Within one terminal nothing is greedy.
"""

import json
import random
import re
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from specfleet_common.grammar.constraint import source_of
from specfleet_common.grammar.lark import as_one_terminal

# A larger terminal could pass a limit that the grammar, as it is written, does not.
_MAX_CHARACTERS = 8192
_LIMITS = LLParserLimits(initial_lexer_fuel=100_000, step_lexer_fuel=20_000, verbose_errors=False)
_NUM_SAMPLES = 16
_SAMPLE_BYTES = 256
_ENDLESS_BYTES = 32  # so many forced bytes, where another could have come, count as endless


def without_greed(source: str) -> str:
    """Gives a Lark grammar as one terminal, if each text that it derives hangs it as it stands.

    A grammar with any other way to go keeps its masks, greed and all. The texts are drawn alike
    every time, so every process makes the same choice.
    """
    grammar = json.loads(source)["grammars"][0]
    if "name" in grammar:  # it was GBNF, whose terminals are cut so that greed does no harm
        return source
    text = grammar["lark_grammar"]
    if len(text) > _MAX_CHARACTERS or not (terminal := as_one_terminal(text)):
        return source
    joined = source_of({"lark_grammar": terminal})
    as_joined = LLMatcher(_bytes(), joined, log_level=0, limits=_LIMITS)
    if as_joined.is_error():  # as by recursion
        return source
    as_written = LLMatcher(_bytes(), source, log_level=0, limits=_LIMITS)
    rng = random.Random(0)
    literals = [list(literal.encode()) for literal in re.findall(r'"([^"\\]+)"', text)]
    for _ in range(_NUM_SAMPLES):
        sample = _sample(as_joined.deep_copy(), rng, literals, sorted(set(text.encode())))
        if not _hangs(as_written.deep_copy(), sample):
            return source
    return joined


def _hangs(matcher: LLMatcher, sample: list[int]) -> bool:
    """Whether the lexer turns away from a text, into bytes that are forced without end.

    It tries each byte in turn, since it is the mask that would never return.
    """
    num_taken = matcher.validate_tokens(sample)
    if num_taken == len(sample) or not matcher.consume_tokens(sample[:num_taken]):
        return False
    for _ in range(_ENDLESS_BYTES):
        allowed = [byte for byte in range(256) if matcher.validate_tokens([byte])]
        if len(allowed) != 1 or matcher.is_accepting() or not matcher.consume_tokens(allowed):
            return False
    return True


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def _sample(
    matcher: LLMatcher, rng: random.Random, literals: list[list[int]], familiar: list[int]
) -> list[int]:
    """Draws the start of a text, or a whole one with its EOS. It favours the grammar's own text."""
    eos = _bytes().eos_token
    sample: list[int] = []
    while len(sample) < _SAMPLE_BYTES and eos not in sample:
        allowed = matcher.compute_logit_bias()
        if matcher.is_error():
            return []
        piece = rng.choice([[eos], rng.choice(literals or [[eos]]), []])
        if not (piece and allowed[piece[0]] and matcher.validate_tokens(piece) == len(piece)):
            options = [byte for byte in familiar if allowed[byte]]
            piece = [rng.choice(options or [token for token, bias in enumerate(allowed) if bias])]
        sample += piece
        matcher.consume_tokens(piece)
    return sample
