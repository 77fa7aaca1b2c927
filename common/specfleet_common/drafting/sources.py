"""Where guesses come from, and what a tree asks of a source that needs no pass."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

Source = Literal["model", "head", "lookup", "memory", "prediction"]


class Hint(NamedTuple):
    """One source's word for a token."""

    token: int
    source: Source
    level: int  # one of a few. Hints of one source and level come true about equally often
    prior: float  # how often that is believed to be, until it has been measured


class Hinter(Protocol):
    """A source that guesses from text alone, for one request."""

    def follow(self, context: Sequence[int]) -> None:
        """Catches up with a context, prompt and output, that has only grown."""

    def hints(self, path: Sequence[int], allows: Callable[[int], bool]) -> list[Hint]:
        """Guesses what follows the context and `path`, among the tokens that the grammar allows."""
