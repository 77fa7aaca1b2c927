"""Follows a reasoning model in and out of its reasoning block."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

# The tags, the text that follows the first, and whether a blank line follows the second.
_BLOCKS = (
    ("<think>", "</think>", "", True),
    ("[THINK]", "[/THINK]", "", False),
    ("<|channel>", "<channel|>", "thought\n", False),
)


@dataclass(frozen=True)
class Reasoning:
    """A reasoning block that the next token may open, that is open, or that has just closed.

    One that is past is None. A block holds its tags, its label and the blank line after it.
    """

    start: int
    end: int
    is_open: bool = False
    is_closed: bool = False
    label: tuple[int, ...] = ()  # the fixed tokens that are yet to come after `start`
    gap: tuple[int, ...] = ()  # those for one and for two newlines, while so many may follow `end`
    call: int | None = None  # opens a tool call, and so ends the block without being part of it

    @property
    def beside_reply(self) -> tuple[int, ...]:
        """The tokens that may come in place of the reply's first, while the block is not open."""
        return self.gap if self.is_closed else (self.start,)

    def holds(self, token: int) -> bool:
        return token != self.call if self.is_open else token in self.beside_reply

    def is_thought(self, token: int) -> bool:
        """Whether a token that the block holds is part of its text."""
        return self.is_open and token not in (self.start, self.end, *self.label[:1])

    def after(self, token: int) -> "Reasoning | None":
        if not self.holds(token):
            return None
        if self.is_closed:
            gap = self.gap[: -1 - self.gap.index(token)]
            return replace(self, gap=gap) if gap else None
        if not self.is_open:
            return replace(self, is_open=True)
        if token == self.end:
            return replace(self, is_open=False, is_closed=True) if self.gap else None
        if self.label:
            return replace(self, label=self.label[1:] if token == self.label[0] else ())
        return self

    def after_prompt(
        self, prompt: list[int], eos_tokens: Collection[int], detokenize: Callable[[int], bytes]
    ) -> "Reasoning | None":
        """Gives the block as a prompt leaves it. A template may open it, or close an empty one."""
        is_last = True
        for token in takewhile(lambda token: token not in eos_tokens, reversed(prompt)):
            if token == self.start:
                return replace(self, is_open=True, label=self.label * (prompt[-1] == token))
            if token == self.end:
                return None if is_last else self
            is_last = is_last and detokenize(token).isspace()
        return self


def find_reasoning(
    tokenizer: Any, vocab_size: int, detokenize: Callable[[int], bytes]
) -> Reasoning | None:
    find = tokenizer.backend_tokenizer.token_to_id

    def spell(text: str) -> list[int]:
        """Gives the text's tokens after a tag, where no tokenizer adds a space of its own."""
        tokens: list[int] = tokenizer.encode(end + text, add_special_tokens=False)[1:]
        return [token for token in tokens if detokenize(token) != b" "]

    for start, end, label, has_gap in _BLOCKS:
        first = find(start)
        last = find(end)
        if first is not None and last is not None and max(first, last) < vocab_size:
            gap = (*spell("\n")[:1], *spell("\n\n")[:1]) if has_gap else ()
            gap = tuple(token for token in gap if detokenize(token).isspace())
            return Reasoning(first, last, label=tuple(spell(label)), gap=gap)
    return None
