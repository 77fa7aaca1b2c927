"""Finds where an answer has got to in a text that it resembles, again after each edit."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# A place's score is about the bytes that match there, and more if it is near the last good one.
MATCHED = 12  # from here on, a match is no accident
_SETTLED = 24  # and from here on, no better one is looked for
_NEAR_BONUS, _BACKWARD_PENALTY = 10, 3
# The lengths of the answer's end that are looked for, within a window around the last good place.
_SUFFIXES = (1, 2, 4, 8, 16, 32, 64)
_WINDOW = 2048
_FAR_BYTES = 24  # the length that is looked for in all of the text
WORD = re.compile(rb" ?\w{1,64}")
MAX_WORD = 32  # the bytes that an answer may write in place of one word
_AFTER_WORD = 8  # the score of the place right after such a word


class Place(NamedTuple):
    """Where in a text some answer has got to."""

    offset: int
    anchor: int  # the offset of the last good place
    score: float = MATCHED  # below 0 if it has no place
    num_matched: int = 0  # the bytes before `offset` that the answer is known to end with
    num_strayed: int = 0  # the answer's bytes since the last good place
    tail: bytes = b""  # its last bytes

    def after(self, data: bytes, text: bytes, *, looks_far: bool) -> "Place":
        """Gives the place once the answer has gone on with `data`.

        Only `looks_far` makes its time depend on the text's length.
        """
        tail = (self.tail + data)[-_SUFFIXES[-1] :]
        anchor = self.anchor
        num_strayed = self.num_strayed + len(data)
        offset, num_matched, score = 0, 0, -math.inf
        if self.score >= 0 and text.startswith(data, self.offset):
            offset = self.offset + len(data)
            num_matched = self.num_matched + len(data)
            score = self.score + _weight(data)
        if score < _AFTER_WORD and (end := self.word_end(text)) and text.startswith(data, end):
            offset, num_matched, score = end + len(data), len(data), _AFTER_WORD + _weight(data)
        if score < _SETTLED:
            for end, size in _matches(tail, text, anchor, looks_far):
                other = _weight(tail[-size:]) + _nearness(end - anchor, size, num_strayed)
                if other > score:
                    offset, num_matched, score = end, size, other
        is_near = 0 <= offset - anchor < _SETTLED + num_matched
        if score >= (MATCHED if is_near else _SETTLED):
            return Place(offset, offset, score, num_matched, 0, tail)
        return Place(offset, anchor, score, num_matched, num_strayed, tail)

    def word_end(self, text: bytes) -> int | None:
        """Gives the end of the word that the answer may be replacing."""
        is_replacing = 0 < self.num_strayed <= MAX_WORD and self.score < _AFTER_WORD
        word = WORD.match(text, self.anchor) if is_replacing else None
        return word.end() if word else None

    def start_in(self, text: bytes, max_size: int) -> int:
        """Gives the offset at which its match begins, or the last `max_size` bytes of that."""
        size = min(self.num_matched, max_size)
        most = min(len(self.tail), self.offset, max_size)
        while size < most and self.tail[-size - 1] == text[self.offset - size - 1]:
            size += 1
        return self.offset - size


def _matches(tail: bytes, text: bytes, anchor: int, looks_far: bool) -> Iterator[tuple[int, int]]:
    """Gives the ends and sizes of the matches of the tail's end that are nearest the anchor."""
    for size in _SUFFIXES:
        if size > len(tail):
            break
        suffix = tail[-size:]
        ahead = text.find(suffix, max(0, anchor - size), anchor + _WINDOW)
        behind = text.rfind(suffix, max(0, anchor - _WINDOW), anchor - 1)
        if ahead < 0 and behind < 0:
            break
        yield from ((start + size, size) for start in (ahead, behind) if start >= 0)
    if looks_far and len(tail) >= _FAR_BYTES:
        suffix = tail[-_FAR_BYTES:]
        if (start := text.find(suffix, anchor)) >= 0 or (start := text.find(suffix)) >= 0:
            yield start + _FAR_BYTES, _FAR_BYTES


def _weight(data: bytes) -> int:
    """Counts bytes as evidence of a place. Indentation is the same in many, so counts as one."""
    return len(b" ".join(data.split())) + data[:1].isspace()


def _nearness(distance: int, num_matched: int, num_strayed: int) -> float:
    """Scores the edit that a match implies, by the bytes that it skips and those that it adds."""
    num_skipped = distance if distance < 0 else max(0, distance - num_matched)
    size = math.log2(1 + abs(num_skipped)) + math.log2(1 + max(0, num_strayed - num_matched))
    return _NEAR_BONUS - size - _BACKWARD_PENALTY * (distance < 0)
