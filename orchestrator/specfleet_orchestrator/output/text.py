"""The output text as it grows: whole characters only, and nothing that a stop may take back."""

import codecs
from collections.abc import Sequence


class OutputText:
    """An answer's text. It holds back half a character, and what may become a stop string."""

    def __init__(self, stops: Sequence[str], prompt_end: bytes = b"") -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(prompt_end)
        # Bytes of a character that the prompt leaves open. The output may complete it.
        self._open = self._decoder.getstate()[0]
        self._sent: list[str] = []
        self._unsent = ""
        self.has_stopped = False

    def add(self, data: bytes, *, may_stop: bool = True) -> bool:
        """Adds bytes, and returns whether they complete a stop string, which ends the text."""
        num_old = len(self._unsent)
        piece = self._decoder.decode(data)
        if self._open and piece:
            if piece.startswith("\ufffd"):  # it did not, and that is the prompt's flaw
                piece = piece[1:]
            self._open = b""
        self._unsent += piece
        if not (may_stop and piece):
            return False
        found = (self._unsent.find(stop, max(0, num_old - len(stop) + 1)) for stop in self._stops)
        if (start := min((index for index in found if index >= 0), default=None)) is None:
            return False
        self._unsent = self._unsent[:start]
        self.has_stopped = True
        return True

    def take(self, *, final: bool) -> str:
        """Gives what is newly safe to send. A character unfinished at the end is left out."""
        end = len(self._unsent) if final else self._start_of_possible_stop()
        piece = self._unsent[:end]
        self._unsent = self._unsent[end:]
        self._sent.append(piece)
        return piece

    @property
    def sent(self) -> str:
        return "".join(self._sent)

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._unsent)):
            ending = self._unsent[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return start
        return len(self._unsent)
