"""Guesses from the text that a request expects its answer to resemble.

It keeps its place in bytes rather than tokens, so another split of the same text loses nothing.
Carriage returns are left out on both sides.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

from specfleet_common.drafting.places import MATCHED, MAX_WORD, WORD, Place
from specfleet_common.drafting.sources import Hint

# For each level, the least score of its places, and how often its guesses are right at first.
_SCORES = (0, 4, 8, 12, 24, 64)
_PRIORS = (0.15, 0.45, 0.7, 0.85, 0.95, 0.98)
# Further levels, with their priors.
_OPENING = 6, 0.5  # the answer's first token
_AFTER_WORD = 7, 0.35  # what follows a word that is being replaced
_REPLACED_AGAIN = 8, 0.85  # what the answer wrote for these bytes before
_KEPT_THIS_TIME = 9, 0.15  # the bytes themselves
_MIN_WORD = 3  # the bytes of the shortest word whose replacement is remembered
# An answer that has no good place looks through all of the text after every so many tokens.
_FAR_TOKENS = 4


class Vocabulary(Protocol):
    """Tokens and their bytes."""

    def __call__(self, token: int) -> bytes: ...

    def token_of(self, data: bytes) -> int | None: ...


@dataclass(frozen=True)
class PredictedText:
    """A prediction as the tokenizer splits it. It is flat, to cross from a child process."""

    data: bytes  # after a newline, since an answer may come to it after a sentence or a fence
    tokens: "array[int]"
    bounds: "array[int]"  # where each token starts in `data`, and where the last one ends

    @classmethod
    def of(cls, tokens: Sequence[int], detokenize: Callable[[int], bytes]) -> Self:
        kept = [(token, piece) for token in tokens if (piece := _plain(detokenize(token)))]
        pieces = [b"\n", *(piece for _, piece in kept)]
        bounds = array("i", accumulate(map(len, pieces)))
        return cls(b"".join(pieces), array("i", (token for token, _ in kept)), bounds)


class _Progress(NamedTuple):
    """How far some answer has come."""

    place: Place = Place(offset=1, anchor=1)
    newline: bytes = b"\n"  # as it last wrote one; a lone carriage return if it is half way
    rest: tuple[int, ...] = ()  # of a replacement that it has begun. `place` lies after that


class _Replacement(NamedTuple):
    """A word of the prediction, and what the answer had in its place."""

    word: bytes
    tokens: tuple[int, ...]


class Prediction:
    """A request's prediction, as a `Hinter`. Its place and counts follow from the answer alone.

    A word that the answer has replaced once is expected to be replaced again, as in a renaming.
    """

    def __init__(self, text: PredictedText, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self._text = text
        self._vocabulary = vocabulary
        self._num_followed = num_prompt_tokens
        self._progress: dict[tuple[int, ...], _Progress] = {(): _Progress()}  # by path
        self._is_accepted = bytearray(len(text.tokens))
        self._num_unmatched = 0  # the answer's bytes since the last token that was accepted
        self._strayed: list[int] = []  # the answer's tokens since its last good place
        self._replacements: dict[bytes, _Replacement] = {}  # by their words' first bytes

    @property
    def num_accepted(self) -> int:
        """Its tokens that have appeared in the answer, within a stretch that is no accident."""
        return self._is_accepted.count(1)

    @property
    def num_rejected(self) -> int:
        return self._is_accepted.count(0)

    def follow(self, context: Sequence[int]) -> None:
        progress = self._progress[()]
        for position in range(self._num_followed, len(context)):
            before, token = progress.place, context[position]
            progress = self._after(progress, token, looks_far=position % _FAR_TOKENS == 0)
            place = progress.place
            self._num_unmatched += len(_plain(self._vocabulary(token)))
            if place.score >= MATCHED and place.num_matched:
                self._accept(place)
            self._strayed.append(token)
            if not place.num_strayed:
                if 0 < before.num_strayed <= 2 * MAX_WORD:
                    self._note_replacement(before.anchor, place.offset)
                self._strayed.clear()
        self._num_followed = len(context)
        self._progress = {(): progress}

    def hints(self, path: Sequence[int], allows: Callable[[int], bool]) -> list[Hint]:
        hints: dict[int, Hint] = {}
        for tokens, (level, prior) in self._guesses(self._progress_after(tuple(path))):
            if (token := next(filter(allows, tokens), None)) is not None:
                hints.setdefault(token, Hint(token, "prediction", level, prior))
        return list(hints.values())

    def _guesses(self, progress: _Progress) -> Iterator[tuple[Iterable[int], tuple[int, float]]]:
        """Gives each guess's tokens, of which the first that is allowed counts, and its level."""
        place, newline, rest = progress
        if rest:
            yield rest[:1], _REPLACED_AGAIN
            return
        if place.score >= 0:
            level = bisect_right(_SCORES, place.score) - 1
            kind = (level, _PRIORS[level]) if place.tail else _OPENING
            if replacement := self._replacement_at(place):
                yield replacement.tokens[:1], _REPLACED_AGAIN
                kind = _KEPT_THIS_TIME
            yield self._tokens_at(place.offset, newline), kind
        if end := place.word_end(self._text.data):
            yield self._tokens_at(end, newline), _AFTER_WORD

    def _tokens_at(self, offset: int, newline: bytes) -> Iterator[int]:
        """Gives tokens that the text at `offset` begins with, the likeliest first."""
        text = self._text
        if (number := bisect_right(text.bounds, offset) - 1) >= len(text.tokens):
            return
        wanted = text.data[offset : text.bounds[number + 1]]
        if newline == b"\r\n":
            wanted = wanted.replace(b"\n", newline)
        if self._vocabulary(text.tokens[number]) == wanted:
            yield text.tokens[number]
        for size in range(len(wanted), 0, -1):
            if (token := self._vocabulary.token_of(wanted[:size])) is not None:
                yield token

    def _progress_after(self, path: tuple[int, ...]) -> _Progress:
        size = len(path)
        while (progress := self._progress.get(path[:size])) is None:
            size -= 1
        for token in path[size:]:
            progress = self._after(progress, token, looks_far=False)
        self._progress[path] = progress
        return progress

    def _after(self, progress: _Progress, token: int, *, looks_far: bool) -> _Progress:
        place, newline, rest = progress
        written = self._vocabulary(token)
        newline = _newline_after(newline, written)
        data = _plain(written)
        end = place.offset
        if not rest and (replacement := self._replacement_at(place)):
            rest = replacement.tokens
            end += len(replacement.word)
        if rest and token == rest[0]:
            return _Progress(Place(end, end, place.score, tail=data), newline, rest[1:])
        if data:
            place = place.after(data, self._text.data, looks_far=looks_far)
        return _Progress(place, newline)

    def _replacement_at(self, place: Place) -> _Replacement | None:
        data, offset = self._text.data, place.offset
        found = self._replacements.get(data[offset : offset + _MIN_WORD])
        is_there = found and place.score >= _SCORES[2] and data.startswith(found.word, offset)
        return found if is_there else None

    def _note_replacement(self, start: int, end: int) -> None:
        """Looks at an edit: the answer's strayed tokens stand for the text between these."""
        data, tokens = self._text.data, self._strayed
        while tokens and data.endswith(piece := _plain(self._vocabulary(tokens[-1])), start, end):
            end -= len(piece)
            tokens.pop()
        if tokens and end - start >= _MIN_WORD and WORD.fullmatch(data, start, end):
            word = data[start:end]
            self._replacements[word[:_MIN_WORD]] = _Replacement(word, tuple(tokens))

    def _accept(self, place: Place) -> None:
        """Marks the tokens within the place's match. No byte of the answer counts twice."""
        bounds = self._text.bounds
        first = bisect_left(bounds, place.start_in(self._text.data, self._num_unmatched))
        end = bisect_right(bounds, place.offset) - 1
        if first < end:
            self._is_accepted[first:end] = b"\1" * (end - first)
            self._num_unmatched = place.offset - bounds[end]


def _plain(data: bytes) -> bytes:
    return data.replace(b"\r", b"")


def _newline_after(newline: bytes, written: bytes) -> bytes:
    if written.endswith(b"\r"):
        return b"\r"
    if b"\n" not in written:
        return newline
    return b"\r\n" if newline == b"\r" or b"\r\n" in written else b"\n"
