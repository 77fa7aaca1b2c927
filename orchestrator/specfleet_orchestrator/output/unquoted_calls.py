"""Reads calls whose arguments are not JSON, and writes those as JSON while they come."""

import json
import re

from specfleet_common.model.tool_formats import (
    GEMMA_CALL,
    GEMMA_QUOTE,
    PYTHON_WORDS,
    XML_FUNCTION,
    XML_FUNCTION_END,
    XML_NAME_END,
    XML_NO_VALUE,
    XML_PARAMETER,
    XML_PARAMETER_END,
    JsonLines,
    ToolFormat,
)
from specfleet_orchestrator.output.calls import CallReader

_ESCAPES = {byte: json.dumps(chr(byte))[1:-1].encode() for byte in (*range(32), *b'"\\')}
_WORDS = {python.encode(): word.encode() for python, word in PYTHON_WORDS.items()}
_FUNCTION, _FUNCTION_END = XML_FUNCTION.encode(), XML_FUNCTION_END.encode()
_PARAMETER, _PARAMETER_END = XML_PARAMETER.encode(), XML_PARAMETER_END.encode()
_NAME_END, _NO_VALUE = XML_NAME_END.encode(), XML_NO_VALUE.encode()
_MAY_BECOME_SCALAR = re.compile(rb"[-+.0-9eE]*|[a-zA-Z]{1,5}")


def _escaped(text: bytes) -> bytes:
    return b"".join(_ESCAPES.get(byte) or bytes([byte]) for byte in text)


class XmlReader(CallReader):
    """Reads XML parameters. A value is a string unless `json_lines` matches its first line."""

    def __init__(self, form: ToolFormat, origin: str, json_lines: JsonLines) -> None:
        super().__init__(form, origin)
        self._json_lines = json_lines
        self._json_line = b""  # of the open parameter
        self._separator = b""
        self._read = self._read_function

    def _add_byte(self, byte: int) -> None:
        self._held += bytes([byte])
        self._read()

    def _read_function(self) -> None:
        _, found, name = self._held.partition(_FUNCTION)
        if found and name.endswith(_NAME_END):
            self.begin(name.removesuffix(_NAME_END))
            self._write(b"{")
            self._separator = b""
            self._read = self._read_name

    def _read_name(self) -> None:
        if self._held == _FUNCTION_END:
            self._write(b"}")
            self.calls[-1].is_closed = True
            self._read = self._read_function
        elif self._held.endswith(_NAME_END):
            name = self._held.removeprefix(_PARAMETER).removesuffix(_NAME_END)
            listed, unlisted = self._json_lines[self.calls[-1].name]
            self._json_line = listed.get(name.decode(), unlisted).encode()
            self._write(b'%b"%b": ' % (self._separator, _escaped(name)))
            self._separator = b", "
            self._held = b""
            self._read = self._read_start

    def _read_start(self) -> None:
        """Holds a value's first bytes until they show whether it is a string."""
        if self._held == _NO_VALUE:
            self._held = _PARAMETER_END
        elif _NO_VALUE.startswith(self._held):
            return
        line = self._held.removesuffix(b"\n")
        if self._json_line and line == self._held and _MAY_BECOME_SCALAR.fullmatch(line):
            return
        if self._json_line and re.fullmatch(self._json_line, line):
            self._held = _WORDS.get(line, line) + self._held[len(line) :]
            self._read = self._read_json
        else:
            self._write(b'"')
            self._read = self._read_string
        self._read()

    def _read_json(self) -> None:
        self._write(self._take_value())

    def _read_string(self) -> None:
        has_ended = self._held.endswith(_PARAMETER_END)
        self._write(_escaped(self._take_value()) + b'"' * has_ended)

    def _take_value(self) -> bytes:
        """Gives what is held, but for the parameter's end, or what may become it."""
        held = self._held
        if held.endswith(_PARAMETER_END):
            self._held = b""
            self._read = self._read_name
            return held.removesuffix(_PARAMETER_END)
        start = held.rfind(b"\n")
        end = start if start >= 0 and _PARAMETER_END.startswith(held[start:]) else len(held)
        self._held = held[end:]
        return held[:end]


class GemmaReader(CallReader):
    """Reads Gemma 4's notation, where names are bare and a token stands for the quote."""

    def __init__(self, form: ToolFormat, origin: str) -> None:
        super().__init__(form, origin)
        self._brackets = bytearray()  # those that are open
        self._in_string = False
        self._expects_name = False

    def add(self, token: int, data: bytes) -> None:
        if token == self._form.tokens[GEMMA_QUOTE]:
            self._write(b'"')
            self._in_string = not self._in_string
            self._expects_name = False
        elif self._in_string:
            self._write(_escaped(data.replace(b"\0", b"")))  # see `GemmaWriter._quoted`
        elif token not in (self._form.opener, self._form.closer):
            super().add(token, data)

    def _add_byte(self, byte: int) -> None:
        letter = bytes([byte])
        if not self.is_in_call and letter == b"{":
            self.begin(self._held.removeprefix(GEMMA_CALL.encode()))
        if not self.is_in_call or letter not in b"{}[],:":
            self._held += letter
            return
        word, self._held = self._held, b""
        is_name = self._expects_name and word
        self._write(b'"%b"' % _escaped(word) if is_name else _WORDS.get(word, word))
        self._write(letter + b" " * (letter in b",:"))
        if letter in b"{[":
            self._brackets += letter
        elif letter in b"}]":
            self._brackets.pop()
        self._expects_name = letter in b"{," and self._brackets[-1:] == b"{"
        self.calls[-1].is_closed = not self._brackets
