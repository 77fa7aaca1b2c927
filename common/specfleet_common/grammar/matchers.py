"""The child's side of a grammar: llguidance's matchers, and the calls that work on them.

Any of these calls may never return, so only a sandbox's children make them.
"""

import importlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from llguidance import LLMatcher

from specfleet_common.errors import RequestError
from specfleet_common.grammar.compiler import GrammarCompiler, failure
from specfleet_common.grammar.constraint import Constraint, translate
from specfleet_common.grammar.openers import Openers
from specfleet_common.sandbox.child import allow

# CPU time. A step is one token, or one mask.
TRANSLATE_S = 8.0
STEP_S = 1.5
_COMPILE_S = 1.5
_MAX_COMPILE_S = 15.0
_COMPILE_BYTES_PER_S = 2**15  # of source, for which it gets more

START = 0  # the number of the matcher that has taken no token
# Forced tokens are followed unasked, which saves a hop for each, but not far or for long.
MAX_FOLLOWED = 15
_FOLLOW_S = 0.005
_MAX_RESPELL_BYTES = 256
_WARM_UP = {"properties": {"a": {"pattern": r"^\w+$"}, "b": {"minimum": 1}, "c": {"enum": ["d"]}}}


class Walk(NamedTuple):
    """Asks for the mask that comes after `tokens`, from a matcher that the child holds."""

    base: int
    tokens: list[int]
    number: int  # for the new matcher. Those of forced tokens get the numbers after it
    follows_forced: bool = False


# The allowed tokens with bit t for token t, the closers among them, and why there are none.
Mask = tuple[int, int, RequestError | None]


def compile_s(source: str) -> float:
    """Gives the CPU time within which a grammar has to compile."""
    return min(_MAX_COMPILE_S, _COMPILE_S + len(source) / _COMPILE_BYTES_PER_S)


class Matchers:
    """One grammar's matchers, by number. The fork server holds it with no grammar yet.

    A matcher never moves: a step is taken on a copy. llguidance can roll back instead, but that
    sometimes leaves a wrong mask.
    """

    def __init__(
        self, tokenizer: str, vocab_size: int, eos_tokens: Sequence[int], imports: Sequence[str]
    ) -> None:
        for module in imports:
            importlib.import_module(module)
        self._compiler = GrammarCompiler(tokenizer, vocab_size, eos_tokens)
        self._held: dict[int, LLMatcher] = {}
        try:
            self._openers = Openers(self._compiler.tokenizer)
        except RequestError:  # each grammar will get that refusal
            return
        # What is set up at first use is set up here, so that no child has to.
        with suppress(RequestError):  # a tokenizer may be unable to write it
            self._compiler.compile(translate(Constraint("warm-up", "json_schema", _WARM_UP)))

    def translate(self, write: Callable[[GrammarCompiler], str], field: str) -> str:
        """Compiles the source that `write` gives, and returns it."""
        source = write(self._compiler)
        allow(compile_s(source))
        self.compile(source, field)
        return source

    def compile(self, source: str, field: str) -> None:
        self._held = {START: self._compiler.compile(source, field)}

    def masks(
        self, walks: list[Walk], dropped: list[int], is_fixed_json: bool
    ) -> tuple[list[list[Mask]], float]:
        """Gives each walk's mask and those of the tokens that it forces; then the time it took."""
        started = time.process_time()
        found = []
        for base, tokens, first, follows_forced in walks:
            masks: list[Mask] = []
            found.append(masks)
            for number in range(first, first + MAX_FOLLOWED + 1):
                matcher = self._held[number] = self._after(base, tokens)
                masks.append(self._mask(matcher, tokens[-1] if tokens and is_fixed_json else -1))
                allowed = masks[-1][0]
                if not follows_forced or allowed.bit_count() != 1 or matcher.is_stopped():
                    break
                if time.process_time() - started > _FOLLOW_S:
                    break
                base, tokens = number, [allowed.bit_length() - 1]
        for number in dropped:  # last, since a walk may start from one
            self._held.pop(number, None)
        return found, time.process_time() - started

    def respell(self, base: int, tokens: list[int], recent: list[int]) -> list[int]:
        """Gives the tokenizer's split of the last token and the text that it forces, if any."""
        tokenizer = self._compiler.tokenizer
        if tokenizer.is_special_token(tokens[-1]):
            return []
        if not (forced := self._after(base, tokens).compute_ff_bytes()[:_MAX_RESPELL_BYTES]):
            return []
        text = tokenizer.decode_bytes(tokens[-1:]) + forced
        split, _ = tokenizer.tokenize_partial(text, recent)
        return split if text.startswith(tokenizer.decode_bytes(split)) else []

    def _after(self, base: int, tokens: list[int]) -> LLMatcher:
        matcher = self._held[base].deep_copy()
        for token in tokens:
            allow(STEP_S)
            matcher.consume_token(token)
        return matcher

    def _mask(self, matcher: LLMatcher, last_token: int) -> Mask:
        allow(STEP_S)
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error():  # llguidance makes it look finished, with an EOS-only mask
            return 0, 0, failure(matcher.get_error())
        return *self._openers.after(last_token, allowed & self._compiler.all_tokens), None
