"""Takes a model's reasoning out of its output: a block between two tags, or harmony's channel."""

import re
from collections.abc import Callable
from typing import Protocol

from specfleet_common.model.reasoning import Reasoning
from specfleet_common.model.tool_formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    RECIPIENT,
    START,
    ToolFormat,
)

_BETWEEN_MESSAGES = b"\n\n"
_ROLE, _TO = b"assistant", b" to="
_TOOL = re.compile(re.escape(RECIPIENT.encode()) + b"([^ ]+)")
_TO_ANOTHER = re.compile(_TO + b"(?!%b( |$))" % _ROLE)  # the model may address its answer to itself


class Splitter(Protocol):
    """Parts the reasoning from the reply, which is text and calls."""

    num_tokens: int  # of reasoning, with its markup

    def add(self, token: int, data: bytes) -> tuple[bytes, bytes | None]:
        """Gives what a token adds to each. A token that is no part of the reply gives it None."""


class BlockSplitter:
    """Parts a block at the start of the output from the rest, and drops a blank line between.

    With `later`, the tags of such a block count anywhere, as Gemma may write them after its text.
    """

    def __init__(self, block: Reasoning | None, later: Reasoning | None = None) -> None:
        self.num_tokens = 0
        self._block = block
        self._later = later

    def add(self, token: int, data: bytes) -> tuple[bytes, bytes | None]:
        block = self._block or self._later
        self._block = block.after(token) if block else None
        if self._later and token == self._later.end:
            self.num_tokens += 1
            return b"", None
        if not (block and block.holds(token)):
            return b"", data
        self.num_tokens += not block.is_closed
        return data if block.is_thought(token) else b"", None


class ChannelSplitter:
    """Sorts harmony's messages by their headers, and tells `open_call` of one that calls a tool.

    Without a grammar the model may write anything: a message to a tool that it was not given counts
    as reasoning, and text in place of a header as the answer.
    """

    def __init__(
        self, form: ToolFormat, open_call: Callable[[bytes], None] | None, *, is_continued: bool
    ) -> None:
        self.num_tokens = 0
        self._names = {token: name for name, token in form.tokens.items()}
        self._open_call = open_call
        self._header: bytes | None = None if is_continued else b""
        self._num_header_tokens = 0
        self._is_thought = False
        self._has_written = {True: False, False: False}  # reasoning, and text
        self._separator = b""

    def add(self, token: int, data: bytes) -> tuple[bytes, bytes | None]:
        name = self._names.get(token)
        if self._header is None and not name:
            self.num_tokens += self._is_thought
            return self._in_message(data)
        if name == END:
            self.num_tokens += self._is_thought and self._header is None
            self._header = b""
            return b"", None
        self._num_header_tokens += 1
        header = self._header or b""
        if name == MESSAGE:
            self._start_message(header)
            return b"", None
        # A token ends a word of the header as a space does.
        self._header = header + {START: b"", CHANNEL: b" :", CONSTRAIN: b" "}.get(name or "", data)
        rest = self._header.removeprefix(_ROLE)
        if rest.startswith((_TO, b" :")) or _TO.startswith(rest) or _ROLE.startswith(rest):
            return b"", None
        data = self._header
        self._start_message(b"")
        return self._in_message(data)

    def _start_message(self, header: bytes) -> None:
        tool = _TOOL.search(header)
        if tool and self._open_call:
            self._open_call(tool[1])
            self._is_thought = False
            self._separator = b""
        else:
            self._is_thought = b" :analysis" in header or bool(_TO_ANOTHER.search(header))
            self._separator = _BETWEEN_MESSAGES * self._has_written[self._is_thought]
        self.num_tokens += self._num_header_tokens * self._is_thought
        self._num_header_tokens = 0
        self._header = None

    def _in_message(self, data: bytes) -> tuple[bytes, bytes | None]:
        if data:
            data = self._separator + data
            self._separator = b""
            self._has_written[self._is_thought] = True
        return (data, None) if self._is_thought else (b"", data)
