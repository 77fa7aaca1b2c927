"""Takes the tool calls out of the output as it grows. The grammar has already fixed their form."""

import hashlib
import re
from dataclasses import dataclass, field

from specfleet_common.model.tool_formats import ToolFormat
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.output.text import OutputText

_NAME = re.compile(rb'"name": "([^"]+)"$')
_QUOTE, _BACKSLASH, _OPEN, _CLOSE = b'"\\{}'


@dataclass(frozen=True)
class ToolCallDelta:
    """A part of a call, or all of it. Only the first part has the id and the name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass
class _Call:
    """One call, whose arguments are followed byte by byte to their closing brace."""

    id: str
    name: str
    arguments: OutputText = field(default_factory=lambda: OutputText(()))
    depth: int = 0
    in_string: bool = False
    is_escaped: bool = False
    is_closed: bool = False

    def add(self, byte: int) -> None:
        if not self.depth and byte != _OPEN:
            return  # still between the name and the arguments
        self.arguments.add(bytes([byte]))
        if self.is_escaped:
            self.is_escaped = False
        elif byte == _QUOTE:
            self.in_string = not self.in_string
        elif self.in_string:
            self.is_escaped = byte == _BACKSLASH
        else:
            self.depth += (byte == _OPEN) - (byte == _CLOSE)
            self.is_closed = not self.depth


class ToolCallParser:
    """Splits the output into text and tool calls. Once the first call opens, nothing is text.

    The calls' ids follow from `origin`, so a later owner gives the same ones.
    """

    def __init__(self, request: Request, form: ToolFormat, heads: list[str], origin: str) -> None:
        self._origin = hashlib.sha256(origin.encode()).digest()
        self._opener = form.opener.encode() if isinstance(form.opener, str) else form.opener
        self._heads = [head.encode() for head in heads]
        self._is_json = request.constraint() is not None  # a tag in its strings is only text
        self._held = b""  # text that may yet open a call, or what has come since the last call
        self._has_text = False
        self._is_calling = request.tool_choice != "auto"
        self._calls: list[_Call] = []
        self._num_announced = 0

    @property
    def is_complete(self) -> bool:
        return bool(self._calls) and self._calls[-1].is_closed

    def add(self, token: int, data: bytes) -> bytes:
        """Takes a token, and returns what is now known to be text."""
        if self._is_calling:
            self._read(data)
            return b""
        if token == self._opener:
            return self._open(self._held, b"")
        self._held = held = self._held + data
        if not self._has_text:
            if held.startswith(tuple(self._heads)):
                return self._open(b"", held)
            if any(head.startswith(held) for head in self._heads):
                return b""
        end = len(held)
        if isinstance(tag := self._opener, bytes) and (not self._is_json or self._opens(tag)):
            if tag in held:
                return self._open(*held.split(tag, 1))
            end -= next(size for size in reversed(range(len(tag))) if held.endswith(tag[:size]))
        if not (self._has_text or held[:end].strip()):
            return b""  # whitespace alone, as after a reasoning block, is no text before a call
        self._has_text = True
        self._held = held[end:]
        return held[:end]

    def release(self) -> bytes:
        """Gives the text that was held back, at the end of the output."""
        held, self._held = self._held, b""
        return b"" if self._is_calling else held

    def take(self) -> list[ToolCallDelta]:
        pieces = []
        for index in range(max(0, self._num_announced - 1), len(self._calls)):
            call = self._calls[index]
            arguments = call.arguments.take(final=False)
            if index >= self._num_announced:
                pieces.append(ToolCallDelta(index, arguments, call.id, call.name))
            elif arguments:
                pieces.append(ToolCallDelta(index, arguments))
        self._num_announced = len(self._calls)
        return pieces

    @property
    def sent(self) -> list[ToolCallDelta]:
        return [
            ToolCallDelta(index, call.arguments.sent, call.id, call.name)
            for index, call in enumerate(self._calls[: self._num_announced])
        ]

    def _opens(self, tag: bytes) -> bool:
        return not self._has_text and self._held[:1] == tag[:1]

    def _open(self, text: bytes, rest: bytes) -> bytes:
        self._is_calling = True
        self._held = b""
        self._read(rest)
        return text if self._has_text or text.strip() else b""

    def _read(self, data: bytes) -> None:
        for byte in data:
            if self._calls and not self._calls[-1].is_closed:
                self._calls[-1].add(byte)
                continue
            self._held += bytes([byte])
            if name := _NAME.search(self._held):
                digest = hashlib.sha256(b"%b%d" % (self._origin, len(self._calls))).hexdigest()
                self._calls.append(_Call(f"call_{digest[:24]}", name[1].decode()))
                self._held = b""
