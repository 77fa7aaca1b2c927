"""The tokens that are worth a drafter's time. Its output layer leaves out the rest."""

from collections.abc import Iterable, Sequence

# A tokenizer numbers its pieces as it learns them, and so the frequent ones first.
_MIN_FREQUENT = 8192
_FREQUENT_SHARE = 6
# Text in another script soon shows this share of tokens that were not thought likely.
_MAX_MISSES = 0.2
_DECAY = 0.96


def frequent_tokens(vocab_size: int, special: Iterable[int]) -> int:
    """Gives the tokens that are likely in any text, with bit t for token t."""
    count = min(vocab_size, max(_MIN_FREQUENT, vocab_size // _FREQUENT_SHARE))
    return (1 << count) - 1 | sum(1 << token for token in set(special) if token < vocab_size)


class LikelyTokens:
    """The frequent tokens and those of one request's text, for as long as they foresee it well."""

    def __init__(self, frequent: int) -> None:
        self._bits = frequent
        self._num_frequent = frequent.bit_count()
        self._num_followed = 0
        self._misses = 0.0  # the recent share of the answer's tokens

    def follow(self, context: Sequence[int], num_prompt_tokens: int) -> None:
        """Catches up with a context that has grown."""
        for token in set(context[self._num_followed : num_prompt_tokens]):
            self._bits |= 1 << token
        for token in context[max(self._num_followed, num_prompt_tokens) :]:
            is_missed = not self._bits >> token & 1
            self._misses = _DECAY * self._misses + (1 - _DECAY) * is_missed
            self._bits |= 1 << token
        self._num_followed = len(context)

    def for_rows(self, masks: Sequence[int], *, has_closers: bool = False) -> int | None:
        """Gives the tokens for a step whose rows have these grammar masks, if any. None is all."""
        if self._misses > _MAX_MISSES:
            return None
        # A closer's chance depends on the tokens that its mask bars.
        wanted = self._bits if has_closers or not masks else 0
        for mask in masks:
            wanted |= mask if mask.bit_count() <= self._num_frequent else self._bits
        return wanted
