"""Reads msgpack that may be malformed."""

from typing import Any

import msgpack


def unpack(data: bytes, **options: Any) -> Any:
    """Raises ValueError or `msgpack.UnpackException`.

    msgpack makes room for a list as soon as it is announced, so a thousand nested announcements
    in a few megabytes would take gigabytes. Walking over the data first builds nothing.
    """
    walker = msgpack.Unpacker(max_buffer_size=len(data))
    walker.feed(data)
    try:
        walker.skip()
    except msgpack.OutOfData:
        raise ValueError("the data is incomplete") from None
    return msgpack.unpackb(data, **options)
