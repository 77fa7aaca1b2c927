"""Remembers which texts a worker has been sent, as a guess at what its prefix cache holds."""

from collections import OrderedDict
from collections.abc import Iterator

_BLOCK = 32
_MAX_BLOCKS = 2**15  # a million tokens, in about 4 MB


class Prefixes:
    """The hashed blocks of the prompts and answers that one worker was last sent."""

    def __init__(self, num_tokens: int) -> None:
        self.num_tokens = num_tokens  # that the worker keeps
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def add(self, tokens: list[int], salt: str) -> None:
        for block in reversed(list(_chain(tokens, salt))):  # so that its end is forgotten first
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > min(self.num_tokens // _BLOCK, _MAX_BLOCKS):
            self._blocks.popitem(last=False)

    def num_missing(self, tokens: list[int], salt: str) -> int:
        num_held = 0
        for block in _chain(tokens, salt):
            if block not in self._blocks:
                break
            num_held += _BLOCK
        return len(tokens) - num_held


def _chain(tokens: list[int], salt: str) -> Iterator[int]:
    """Hashes each block with all before it. A collision only costs a prefill."""
    block = hash(salt)
    for end in range(_BLOCK, len(tokens) + 1, _BLOCK):
        block = hash((block, *tokens[end - _BLOCK : end]))
        yield block
