"""Turns the text that a grammar forces into tokens, with no forward pass."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from specfleet_common.grammar.state import GrammarState

Skip = Literal["partial_character", "length", "no_room", "unlikely", "respelling"]

# What respelling reads of the tokens before.
_WINDOW_TOKENS = 4


@dataclass(frozen=True)
class Jump:
    """Tokens that the grammar forces."""

    tokens: list[int]
    skip: Skip | None = None  # why there are none, though text is forced


@dataclass(frozen=True)
class JumpPlanner:
    """Finds forced tokens. Grammar states never change, so planning commits nothing."""

    detokenize: Callable[[int], bytes]
    max_jump_tokens: int

    def plan(self, state: GrammarState, before: Sequence[int], room: int) -> Jump:
        """Gives the tokens that masked decoding would after `before`, while it has no choice."""
        tokens: list[int] = []
        while (token := state.forced) is not None:
            if len(tokens) == min(room, self.max_jump_tokens):
                if not tokens:
                    return Jump([], "length")
                break
            tokens.append(token)
            if token in state.spec.eos_tokens:
                break
            state = state.after(token)
        whole = self._whole_characters(before, tokens)
        return Jump(whole, "partial_character" if tokens and not whole else None)

    def respell(
        self, state: GrammarState, before: Sequence[int], token: int, room: int
    ) -> list[int]:
        """Gives tokens to replace `token`, if it splits otherwise with the text that it forces.

        They hold more text than it did. `state` is the one before `token`.
        """
        text = self.detokenize(token)
        if not text or state.forced is not None:
            return []
        tokens = state.respelling(token, before[-_WINDOW_TOKENS:])
        tokens = self._whole_characters(before, tokens[: min(room, self.max_jump_tokens)])
        spelt = b"".join(map(self.detokenize, tokens))
        if len(spelt) <= len(text) or tokens[0] == token:
            return []
        fits = max(tokens) < state.spec.vocab_size and state.after_all(tokens).mask
        return tokens if fits else []

    def _whole_characters(self, before: Sequence[int], tokens: list[int]) -> list[int]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        decoder.decode(b"".join(map(self.detokenize, before[-_WINDOW_TOKENS:])))
        end = 0
        for count, token in enumerate(tokens, 1):
            decoder.decode(self.detokenize(token))
            if not decoder.getstate()[0]:
                end = count
        return tokens[:end]
