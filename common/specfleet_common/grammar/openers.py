"""Keeps the fixed JSON style from turning a list into an empty one.

A model that writes a bare `[` mostly means to start a new line. With whitespace masked, `]` is
the best of what is left, because `["` is only ever seen as one token: "list three fruits" gives
`[]`. So right after an opening bracket, what the model gave to masked tokens goes to the tokens
that begin an item, and the closing bracket keeps the probability that it had.
"""

from collections.abc import Callable

from llguidance import LLTokenizer

_CLOSERS = {b"[": b"]", b"{": b"}"}
_QUOTE = b'"'


class Openers:
    """A tokenizer's tokens that end in an opening bracket, and those that would close each."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        ordinary = (t for t in range(tokenizer.vocab_size) if not tokenizer.is_special_token(t))
        texts = {token: tokenizer.decode_bytes([token]) for token in ordinary}

        def mask(holds: Callable[[bytes], bool]) -> int:
            return sum(1 << token for token, text in texts.items() if holds(text))

        def starting_with(byte: bytes) -> int:
            return mask(lambda text: text[:1] == byte)

        closers = {opener: starting_with(closer) for opener, closer in _CLOSERS.items()}
        self._closers = {t: closers[text[-1:]] for t, text in texts.items() if text[-1:] in closers}
        self._quote = mask(lambda text: text == _QUOTE)
        self._longer_quotes = starting_with(_QUOTE) & ~self._quote
        self._max_structural = tokenizer.vocab_size // 2

    def after(self, token: int, mask: int) -> tuple[int, int]:
        """Returns the mask that follows `token`, and those of its tokens that close it at once."""
        if token not in self._closers or mask.bit_count() > self._max_structural:
            return mask, 0  # no bracket, or one inside a string
        if mask & self._quote:
            # The model ranks `"]` and the like at random here. The plain quote starts them too.
            mask &= ~self._longer_quotes
        closers = mask & self._closers[token]
        return mask, closers if closers != mask else 0
