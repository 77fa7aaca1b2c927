"""Writes JSON whose large parts are already written, so that nobody has to hold them as objects."""

import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

# What stands for a part until it is put in. No user can know it, and so write it.
_GAP = secrets.token_hex(16)


@dataclass(frozen=True)
class RawJson:
    """A value as JSON text in UTF-8."""

    data: bytes


def join_lists(lists: Iterable[bytes]) -> RawJson:
    """Makes one list of several, each of which is JSON text with nothing around its brackets."""
    items = (memoryview(one)[1:-1] for one in lists if one != b"[]")  # they may be many megabytes
    parts = [part for item in items for part in (b",", item)]
    return RawJson(b"".join([b"[", *parts[1:], b"]"]))


def dump_json(value: object, *, ensure_ascii: bool = False, **options: Any) -> bytes:
    """As `json.dumps` in UTF-8, where half a surrogate pair is escaped. It takes `RawJson` too."""
    parts: list[bytes] = []

    def leave_gap(part: object) -> str:
        if not isinstance(part, RawJson):
            raise TypeError(f"Object of type {type(part).__name__} is not JSON serializable")
        parts.append(part.data)
        return _GAP

    text = json.dumps(value, ensure_ascii=ensure_ascii, default=leave_gap, **options)
    data = text.encode(errors="backslashreplace")
    if not parts:
        return data
    return b"".join(chain(*zip(data.split(f'"{_GAP}"'.encode()), [*parts, b""], strict=True)))
