"""An event's `crc`, which covers all before it, so that it tells whose history a stream holds."""

import zlib
from collections.abc import Mapping


def checksum(previous: str, fields: Mapping[str, str]) -> str:
    """`previous` is the `crc` of the event before, or empty for the first."""
    values = (value for name, value in fields.items() if name != "crc")
    history = "\0".join([previous, *values])
    return f"{zlib.crc32(history.encode()):08x}"
