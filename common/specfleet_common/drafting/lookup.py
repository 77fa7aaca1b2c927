"""Guesses that the text will go on as it did where its last tokens appeared before."""

from collections.abc import Callable, Sequence

from specfleet_common.drafting.sources import Hint

# The lengths that are matched, longest first, and how often such a match is right at first.
MATCHES = {32: 0.975, 16: 0.93, 8: 0.85, 4: 0.65, 3: 0.5, 2: 0.3, 1: 0.12}
LONG_MATCH = 16
_LONGEST = max(MATCHES)


class Lookup:
    """An index of a context's n-grams. Adding a token or asking costs the same at any length."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self.num_tokens = 0
        self._recent: tuple[int, ...] = ()
        # By hash, which is a third of the memory. A collision only makes a wrong guess.
        self._next: dict[int, int] = {}
        self.extend(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for length in MATCHES:
                if length <= len(self._recent):
                    self._next[hash(self._recent[-length:])] = token
            self._recent = (*self._recent[1 - _LONGEST :], token)
        self.num_tokens += len(tokens)

    def follow(self, context: Sequence[int]) -> None:
        """Catches up with a context that has only grown."""
        self.extend(context[self.num_tokens :])

    def guess(self, path: Sequence[int], allows: Callable[[int], bool]) -> tuple[int, int] | None:
        """Gives what last followed the longest match of the context and `path`, and its length."""
        recent = (*self._recent, *path[-_LONGEST:])
        for length in MATCHES:
            token = self._next.get(hash(recent[-length:])) if length <= len(recent) else None
            if token is not None and allows(token):
                return token, length
        return None

    def hints(self, path: Sequence[int], allows: Callable[[int], bool]) -> list[Hint]:
        """Gives its guess as a `Hinter` does. The level is the length of the match."""
        if (found := self.guess(path, allows)) is None:
            return []
        token, length = found
        return [Hint(token, "lookup", length, MATCHES[length])]
