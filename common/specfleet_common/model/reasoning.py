"""Follows a reasoning model in and out of its reasoning block."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Reasoning:
    """A reasoning block that is open, or that the next token may open. One that is past is None."""

    start: int
    end: int
    is_open: bool = False

    def holds(self, token: int) -> bool:
        return self.is_open or token == self.start

    def after(self, token: int) -> "Reasoning | None":
        if not self.holds(token) or token == self.end:
            return None
        return replace(self, is_open=True)

    def after_prompt(
        self, prompt: list[int], eos_tokens: Collection[int], detokenize: Callable[[int], bytes]
    ) -> "Reasoning | None":
        """Gives the block as a prompt leaves it. A template may open it, or close an empty one."""
        is_last = True
        for token in takewhile(lambda token: token not in eos_tokens, reversed(prompt)):
            if token == self.start:
                return replace(self, is_open=True)
            if token == self.end:
                return None if is_last else self
            is_last = is_last and detokenize(token).isspace()
        return self


def find_reasoning(vocab: Mapping[str, int], vocab_size: int) -> Reasoning | None:
    for start, end in _TAGS:
        if max(vocab.get(start, vocab_size), vocab.get(end, vocab_size)) < vocab_size:
            return Reasoning(vocab[start], vocab[end])
    return None
