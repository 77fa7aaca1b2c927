"""Reads replies that hold request entries, in bounded memory however large an entry is.

Redis has no blocking read that leaves out the payload, and redis-py's parsers keep all of it.
"""

import re
from asyncio import IncompleteReadError, StreamReader
from typing import Any

from redis._parsers import _AsyncRESP2Parser
from redis.exceptions import ConnectionError, InvalidResponse

from specfleet_common.protocol.entry import ADDRESS_FIELDS, MAX_ENTRY_BYTES, MAX_FIELDS
from specfleet_common.redis.streams import Entry

_ENTRY_ID = re.compile(rb"\d+-\d+")
_CHUNK = 2**16
# An id, or a name for replies, is no longer than this.
_SHORT = 128


class EntryParser(_AsyncRESP2Parser):
    """A reply parser that gives `Entry` objects. One past a limit keeps only its address."""

    async def read_response(self, disable_decoding: bool = False) -> Any:
        try:
            return await self._value(await self._line())
        except IncompleteReadError:
            raise ConnectionError("Connection closed by server.") from None

    @property
    def _reader(self) -> StreamReader:
        if not self._connected or self._stream is None:
            raise ConnectionError("Connection closed by server.")
        return self._stream

    async def _line(self) -> bytes:
        return (await self._reader.readuntil(b"\r\n"))[:-2]

    async def _value(self, line: bytes) -> Any:
        kind, rest = line[:1], line[1:]
        match kind:
            case b"-":
                error = self.parse_error(rest.decode(errors="replace"))  # type: ignore[no-untyped-call]
                if isinstance(error, ConnectionError):
                    raise error
                return error
            case b"+":
                return rest
            case b":":
                return int(rest)
            case b"$" | b"*" if rest == b"-1":
                return None
            case b"$":
                return await self._bulk(int(rest), keep=True)
            case b"*":
                return await self._array(int(rest))
        raise InvalidResponse(f"Protocol Error: {line!r}")

    async def _array(self, length: int) -> Any:
        items: list[Any] = []
        for _ in range(length):
            line = await self._line()
            match items:
                case [bytes() as name] if line[:1] == b"*" and _ENTRY_ID.fullmatch(name):
                    return await self._entry(name.decode(), int(line[1:]) // 2)
            items.append(await self._value(line))
        return items

    async def _entry(self, entry_id: str, num_fields: int) -> Entry:
        fields: list[tuple[bytes, bytes]] = []
        size = 0
        for index in range(num_fields):
            pair = []
            for _ in ("name", "value"):
                size += (length := int((await self._line())[1:]))
                fits = size <= MAX_ENTRY_BYTES and index <= MAX_FIELDS
                pair.append(await self._bulk(length, keep=fits or length <= _SHORT))
            if fits or (pair[0] in ADDRESS_FIELDS and len(fields) <= 2 * MAX_FIELDS):
                fields.append((pair[0], pair[1]))
        return Entry(entry_id, fields, size)

    async def _bulk(self, length: int, *, keep: bool) -> bytes:
        data = await self._reader.readexactly(length) if keep else b""
        for start in range(len(data), length, _CHUNK):
            await self._reader.readexactly(min(_CHUNK, length - start))
        await self._reader.readexactly(2)
        return data
