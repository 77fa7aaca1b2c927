"""The output text as it grows: whole characters only, and nothing that a stop may take back."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence


class OutputText:
    """An answer's text. It holds back half a character, and what may become a stop string."""

    def __init__(self, stops: Sequence[str], prompt_end: bytes = b"") -> None:
        self._stops = sorted(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(prompt_end)
        # Bytes of a character that the prompt leaves open. The output may complete it.
        self._open = self._decoder.getstate()[0]
        self._sent: list[str] = []
        self._unsent = ""
        self._hidden: set[int] = set()  # the places in `_unsent` that special tokens' names have
        self.stop_string = ""  # the one that ended the text

    @property
    def has_stopped(self) -> bool:
        return bool(self.stop_string)

    def add_special(self, name: str, *, may_stop: bool) -> bool:
        """Adds a special token, which is no part of the text, but may be of a stop string."""
        if not any(name in stop for stop in self._stops):
            return False
        self._hidden.update(range(len(self._unsent), len(self._unsent) + len(name)))
        return self._add_piece(name, may_stop)

    def add(self, data: bytes, *, may_stop: bool = True) -> bool:
        """Adds bytes, and returns whether they complete a stop string, which ends the text."""
        piece = self._decoder.decode(data)
        if self._open and piece:
            if piece.startswith("\ufffd"):  # it did not, and that is the prompt's flaw
                piece = piece[1:]
            self._open = b""
        return self._add_piece(piece, may_stop)

    def take(self, *, final: bool) -> str:
        """Gives what is newly safe to send. A character unfinished at the end is left out."""
        end = len(self._unsent) if final else self._start_of_possible_stop()
        piece = self._unsent[:end]
        self._unsent = self._unsent[end:]
        if self._hidden:
            piece = "".join(letter for at, letter in enumerate(piece) if at not in self._hidden)
            self._hidden = {at - end for at in self._hidden if at >= end}
        self._sent.append(piece)
        return piece

    @property
    def sent(self) -> str:
        return "".join(self._sent)

    def _add_piece(self, piece: str, may_stop: bool) -> bool:
        num_old = len(self._unsent)
        self._unsent += piece
        if not (may_stop and piece):
            return False
        starts = (self._unsent.find(stop, max(0, num_old - len(stop) + 1)) for stop in self._stops)
        found = [pair for pair in zip(starts, self._stops, strict=True) if pair[0] >= 0]
        if found:
            start, self.stop_string = min(found)
            self._unsent = self._unsent[:start]
        return bool(found)

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._unsent)):
            ending = self._unsent[start:]
            place = bisect_left(self._stops, ending)  # those that start with it would come next
            if place < len(self._stops) and self._stops[place].startswith(ending):
                return start
        return len(self._unsent)
