"""Reads the files that users name, however their editor saved them."""

import json
import sys
from pathlib import Path
from typing import Any

from common.errors import FatalError, first_line

_WRAPPER = {"schema", "name", "description", "strict"}


def read_text(file: Path | None) -> str:
    """None is standard input."""
    try:
        data = file.read_bytes() if file else sys.stdin.buffer.read()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise FatalError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        name = file or "standard input"
        raise FatalError(f"{name} is not {error.encoding} at byte {error.start}") from None


def parse_json(text: str, name: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FatalError(f"{name} is not JSON: {first_line(error)}") from None


def read_response_format(file: Path) -> dict[str, Any]:
    """The file holds a schema, or one in either of the wrappers that OpenAI's API puts round it.

    Read as a schema, a wrapper would be only unknown keywords, and would allow anything.
    """
    value = parse_json(read_text(file), file)
    if isinstance(value, dict) and value.get("type") == "json_schema":
        return value
    if isinstance(value, dict) and {"schema"} <= value.keys() <= _WRAPPER:
        return {"type": "json_schema", "json_schema": value}
    return {"type": "json_schema", "json_schema": {"schema": value}}
