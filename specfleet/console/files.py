"""The files that users name: read however their editor saved them, and failing in one line."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from specfleet_common.errors import FatalError, first_line, quote

# UTF-32's first, since it starts as UTF-16's does.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}

_NAME_IT = "save the file as UTF-8, or name its encoding, as in --encoding cp1252"
_WRAPPER = {"schema", "name", "description", "strict"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_BLANKS = re.compile(r"\s*")
_SLIPS = {
    "```": "remove the Markdown fence",
    "//|/\\*|#": "JSON has no comments",
    "['\u201c\u201d]": "JSON needs straight double quotes",
    "\0": "it looks like UTF-16 without a byte-order mark; save it as UTF-8",
}


def read_text(file: Path | None) -> str:
    """Reads a whole file, or standard input for None."""
    with _open(file, errors="strict", newline="") as text:
        return text.read()


def read_lines(file: Path | None) -> Iterator[str]:
    """Yields each line as it comes, without its ending."""
    with _open(file, errors="strict", newline=None) as text:
        yield from (line.removesuffix("\n") for line in text)


@contextmanager
def open_text(
    file: Path | None,
    encoding: str | None,
    *,
    name: str,
    errors: str = "strict",
    newline: str | None = "",
) -> Iterator[io.TextIOWrapper]:
    """Opens a file of a command that has `--encoding`. A byte-order mark beats that flag."""
    try:
        with _decoded(file, encoding or "utf-8", errors, newline) as text:
            yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start][-30:].decode(error.encoding, "ignore")
        place = f"at the byte {error.object[error.start]:#04x} after {quote(before)}"
        raise FatalError(f"{name} is not {encoding or 'UTF-8'} {place}; {_NAME_IT}") from None
    except UnicodeError as error:
        raise FatalError(f"{name} is not {encoding}: {error}; {_NAME_IT}") from None


def byte_order_mark(start: bytes) -> bytes:
    return next(filter(start.startswith, MARKS), b"")


def read_json_lines(file: Path | None, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yields each value with its line number, or a ValueError for one that cannot be read.

    An array, or objects spread over several lines, is read whole, and its items are numbered.
    """
    name = _name(file)
    with open_text(file, encoding, name=name, errors="surrogateescape", newline=None) as text:
        # Files joined by `cat` have a byte-order mark at each seam.
        lines: Iterator[tuple[int, str]] = enumerate((ln.lstrip("\ufeff") for ln in text), 1)
        number, first = next(((n, line) for n, line in lines if line.strip()), (1, ""))
        lines = chain([(number, first)], lines)
        if first.strip() == "{" or first.lstrip().startswith("["):
            rest = list(lines)
            document = "\n" * (number - 1) + "".join(line for _, line in rest)
            if (items := _read_document(document, name)) is not None:
                yield from enumerate(items, 1)
                return
            lines = iter(rest)
        yield from ((number, _read_line(line)) for number, line in lines if line.strip())


def parse_json(text: str, name: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FatalError(f"{name} is not JSON: {first_line(error)}{_hint(error)}") from None


def read_response_format(file: Path) -> dict[str, Any]:
    """Reads a schema file as a request's `response_format`.

    The schema may be bare, or in either of the wrappers that OpenAI's API puts round it. Read as a
    schema, a wrapper would be only unknown keywords, and would allow anything.
    """
    value = parse_json(read_text(file), file)
    if isinstance(value, dict) and value.get("type") == "json_schema":
        return value
    if isinstance(value, dict) and {"schema"} <= value.keys() <= _WRAPPER:
        return {"type": "json_schema", "json_schema": value}
    return {"type": "json_schema", "json_schema": {"schema": value}}


@contextmanager
def fatal_on_os_error(failure: str) -> Iterator[None]:
    """Turns an OSError into one line: `failure`, and then the system's reason."""
    try:
        yield
    except OSError as error:
        raise FatalError(f"{failure}: {error.strerror or first_line(error)}") from None


@contextmanager
def _open(file: Path | None, *, errors: str, newline: str | None) -> Iterator[io.TextIOWrapper]:
    try:
        with _decoded(file, "utf-8", errors, newline) as text:
            yield text
    except UnicodeDecodeError as error:
        raise FatalError(f"{_name(file)} is not {error.encoding} at byte {error.start}") from None


@contextmanager
def _decoded(
    file: Path | None, encoding: str, errors: str, newline: str | None
) -> Iterator[io.TextIOWrapper]:
    with (
        fatal_on_os_error(f"cannot read {_name(file)}"),
        file.open("rb") if file else open(sys.stdin.fileno(), "rb", closefd=False) as data,
    ):
        mark = data.read(len(byte_order_mark(data.peek(4))))
        with io.TextIOWrapper(data, MARKS.get(mark, encoding), errors, newline) as text:
            yield text


def _read_line(line: str) -> Any:
    if found := _UNDECODED.search(line):
        return ValueError(f"is not UTF-8 at column {found.start() + 1}; {_NAME_IT}")
    try:
        return json.loads(line.rstrip().removesuffix(","))
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return ValueError(f"is not JSON: {problem}{_hint(error)}")
    except (ValueError, RecursionError) as error:
        return ValueError(f"cannot be read: {first_line(error)}")


def _read_document(text: str, name: str) -> list[Any] | None:
    """Reads an array or a run of objects. None if it is JSON Lines that a bad line opens."""
    decoder = json.JSONDecoder()
    values = []
    at = 0
    try:
        while (at := _BLANKS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
    except (ValueError, RecursionError) as error:
        if not any(line.startswith("{") and is_json(line) for line in text.split("\n")):
            raise FatalError(f"{name} is not JSON: {first_line(error)}{_hint(error)}") from None
        return None
    if found := _UNDECODED.search(text):
        number = text.count("\n", 0, found.start()) + 1
        raise FatalError(f"{name} is not UTF-8 at line {number}; {_NAME_IT}")
    if isinstance(values[0], list):
        return values[0] if len(values) == 1 else None
    return values


def is_json(text: str | bytes) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _hint(error: Exception) -> str:
    """Names the usual slip at the place where the parser stopped, if there is one."""
    if isinstance(error, json.JSONDecodeError):
        before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
        for pattern, hint in _SLIPS.items():
            if re.match(pattern, rest):
                return f"; {hint}"
        if before.endswith(",") and rest.startswith(("}", "]")):
            return "; remove the comma before it"
        if not rest:
            return "; it ends too soon" if before else "; it is empty"
    return ""


def _name(file: Path | None) -> str:
    return str(file or "standard input")
