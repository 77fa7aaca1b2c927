"""Reads calls whose arguments are JSON. The grammar has already fixed their form."""

import hashlib
import re
import string
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from specfleet_common.model.tool_formats import (
    MISTRAL_ARGUMENTS,
    MISTRAL_ID,
    MISTRAL_ID_LENGTH,
    ToolFormat,
)
from specfleet_orchestrator.output.text import OutputText

_NAME = re.compile(rb'"name"\s*:\s*"([^"]+)"$')
_QUOTE, _BACKSLASH, _OPEN, _CLOSE = b'"\\{}'
_ID_LETTERS = string.ascii_letters + string.digits


def mistral_id(origin: bytes) -> str:
    """Derives an id of the only shape that Mistral's templates take."""
    digest = hashlib.sha256(origin).digest()[:MISTRAL_ID_LENGTH]
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest)


@dataclass
class Call:
    """One call, with its arguments as JSON text."""

    id: str
    name: str
    arguments: OutputText = field(default_factory=lambda: OutputText(()))
    is_closed: bool = False


class CallReader(ABC):
    """Makes calls of all that follows a reply's first opener.

    Their ids follow from `origin`, so a later owner gives the same ones.
    """

    def __init__(self, form: ToolFormat, origin: str) -> None:
        self.calls: list[Call] = []
        self._form = form
        self._origin = hashlib.sha256(origin.encode()).digest()
        self._held = b""  # what has come since the last part that was understood

    @property
    def is_in_call(self) -> bool:
        return bool(self.calls) and not self.calls[-1].is_closed

    def add(self, token: int, data: bytes) -> None:
        for byte in data:
            self._add_byte(byte)

    def begin(self, name: bytes) -> None:
        origin = b"%b%d" % (self._origin, len(self.calls))
        if self._form.kind in ("mistral", "mistral_list"):
            call_id = mistral_id(origin)
        else:
            call_id = f"call_{hashlib.sha256(origin).hexdigest()[:24]}"
        self.calls.append(Call(call_id, name.decode()))
        self._held = b""

    def _write(self, data: bytes) -> None:
        self.calls[-1].arguments.add(data)

    @abstractmethod
    def _add_byte(self, byte: int) -> None: ...


class JsonReader(CallReader):
    """Finds each call's name in its JSON, and follows its arguments to their closing brace."""

    def __init__(self, form: ToolFormat, origin: str) -> None:
        super().__init__(form, origin)
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def _add_byte(self, byte: int) -> None:
        if not self.is_in_call:
            self._held += bytes([byte])
            if name := _NAME.search(self._held):
                self.begin(name[1])
            return
        if not self._depth and byte != _OPEN:
            return  # still between the name and the arguments
        self._write(bytes([byte]))
        if self._is_escaped:
            self._is_escaped = False
        elif byte == _QUOTE:
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = byte == _BACKSLASH
        else:
            self._depth += (byte == _OPEN) - (byte == _CLOSE)
            self.calls[-1].is_closed = not self._depth


class MistralReader(JsonReader):
    """Takes a name from before `[ARGS]`, and passes over an id that the model writes."""

    def add(self, token: int, data: bytes) -> None:
        tokens = self._form.tokens
        if token == self._form.opener:
            self._held = b""
        elif token not in (tokens[MISTRAL_ARGUMENTS], tokens.get(MISTRAL_ID)):
            super().add(token, data)
        elif not self.is_in_call:
            self.begin(self._held)
