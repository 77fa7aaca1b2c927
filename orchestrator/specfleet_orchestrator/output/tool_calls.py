"""Takes the tool calls out of the output as it grows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from specfleet_common.model.tool_formats import MAX_SPACES, JsonLines, ToolFormat
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.output.calls import CallReader, JsonReader, MistralReader
from specfleet_orchestrator.output.unquoted_calls import GemmaReader, XmlReader

_STRING_OR_SPACES = re.compile(rb'("[^"]*"?)|(?<![ \t\n])[ \t\n]{1,%d}' % MAX_SPACES)
_NO_TOKEN = -1


@dataclass(frozen=True)
class ToolCallDelta:
    """A part of a call, or all of it. Only the first part has the id and the name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


def reader_for(form: ToolFormat, origin: str, json_lines: JsonLines) -> CallReader:
    if form.kind == "xml":
        return XmlReader(form, origin, json_lines)
    readers = {"gemma": GemmaReader, "mistral": MistralReader}
    return readers.get(form.kind, JsonReader)(form, origin)


class ToolCallParser:
    """Splits the reply into text and tool calls. Once the first call opens, nothing is text.

    A reply that starts as the JSON of a call of one of the `untagged` tools needs no opener.
    """

    def __init__(
        self, request: Request, form: ToolFormat, reader: CallReader, untagged: Sequence[str]
    ) -> None:
        self._reader = reader
        self._opener = form.opener
        self._tags = [tag.encode() for tag in form.tags]
        self._heads = tuple(
            f'{{{kind}"name":"{name}","{key}":'.encode()
            for name in untagged
            for kind in ("", '"type":"function",')
            for key in ("parameters", "arguments")
        )
        self._is_json = request.constraint() is not None  # a tag in its strings is only text
        self._held = b""  # text that may yet open a call
        self._has_text = False
        self._is_calling = request.must_call and form.kind != "harmony"
        self._num_announced = 0

    @property
    def is_complete(self) -> bool:
        return bool(self._reader.calls) and not self._reader.is_in_call

    def open_call(self, name: bytes) -> None:
        """Opens a call whose name has come apart from the reply, in a message's header."""
        self._is_calling = True
        self._reader.begin(name)

    def add(self, token: int, data: bytes) -> bytes:
        """Takes a token, and returns what is now known to be text."""
        if self._is_calling:
            self._reader.add(token, data)
            return b""
        if token == self._opener:
            return self._open(self._held, b"")
        self._held = held = self._held + data
        if self._heads and not self._has_text:
            compact = _STRING_OR_SPACES.sub(rb"\1", held)
            if compact.startswith(self._heads):
                return self._open(b"", held)
            if any(head.startswith(compact) for head in self._heads):
                return b""
        end = len(held)
        if not self._is_json or (not self._has_text and held.startswith(b"<")):
            if starts := [held.index(tag) for tag in self._tags if tag in held]:
                return self._open(held[: min(starts)], held[min(starts) :])
            begun = (n for tag in self._tags for n in range(len(tag)) if held.endswith(tag[:n]))
            end -= max(begun, default=0)
        if not (self._has_text or held[:end].strip()):
            return b""  # whitespace alone is no text before a call
        self._has_text = True
        self._held = held[end:]
        return held[:end]

    def release(self) -> bytes:
        """Gives the text that was held back, at the end of the output."""
        held, self._held = self._held, b""
        return b"" if self._is_calling else held

    def take(self) -> list[ToolCallDelta]:
        pieces = []
        calls = self._reader.calls
        for index in range(max(0, self._num_announced - 1), len(calls)):
            call = calls[index]
            arguments = call.arguments.take(final=False)
            if index >= self._num_announced:
                pieces.append(ToolCallDelta(index, arguments, call.id, call.name))
            elif arguments:
                pieces.append(ToolCallDelta(index, arguments))
        self._num_announced = len(calls)
        return pieces

    @property
    def sent(self) -> list[ToolCallDelta]:
        return [
            ToolCallDelta(index, call.arguments.sent, call.id, call.name)
            for index, call in enumerate(self._reader.calls[: self._num_announced])
        ]

    def _open(self, text: bytes, rest: bytes) -> bytes:
        self._is_calling = True
        self._held = b""
        self._reader.add(_NO_TOKEN, rest)
        return text if self._has_text or text.strip() else b""
