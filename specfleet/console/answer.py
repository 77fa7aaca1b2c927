"""An answer that is streamed as plain text, and its rate."""

import sys
import time
from typing import TextIO

from specfleet.console.terminal import harmless
from specfleet_common.protocol.events import TokensEvent


class Rate:
    """Times an answer's pieces as they arrive."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self.tokens_per_s: float | None = None  # after the first piece, which waits for the prompt
        self._first: tuple[float, int] | None = None  # its time and tokens

    def add(self, piece: TokensEvent) -> None:
        now = time.monotonic()
        self.num_tokens += len(piece.token_ids)
        self._first = self._first or (now, self.num_tokens)
        first_at, num_first = self._first
        if now - first_at > 0.01:
            self.tokens_per_s = (self.num_tokens - num_first) / (now - first_at)


def write_piece(piece: TokensEvent) -> None:
    """Writes its reasoning to standard error and its text to standard output, at once."""
    _write(piece.reasoning, sys.stderr)
    _write(piece.text, sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    text = harmless(text) if stream.isatty() else text
    stream.buffer.write(text.encode(stream.encoding, errors="backslashreplace"))
    stream.flush()
