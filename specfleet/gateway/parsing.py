"""Reads a call's body. A large one is read in a child process, and comes back as JSON text."""

import gc
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from specfleet.gateway.endpoints import ENDPOINTS, read_call
from specfleet.gateway.endpoints.base import Endpoint
from specfleet_common.errors import RequestError, first_line, invalid
from specfleet_common.protocol.entry import check_counts
from specfleet_common.protocol.events import ErrorEvent, Json
from specfleet_common.protocol.raw_json import RawJson, dump_json
from specfleet_common.protocol.request import MAX_COUNTED_TOKENS
from specfleet_common.sandbox.lines import Line
from specfleet_common.sandbox.owner import Sandbox
from specfleet_common.sandbox.sized import SMALL_BYTES, LargeInputs

MAX_WAITING_BYTES = 384 * 2**20
# A body needs this many times its size to be free, so that larger ones never keep it out.
_HEADROOM = 8
_COUNTED = {"messages": "messages", "input": "messages", "tokens": "prompt_token_ids"}


class BodyParser:
    """Turns bodies into calls, and never holds up the event loop for long."""

    def __init__(self, max_context: Callable[[], Awaitable[int | None]]) -> None:
        self._max_context = max_context
        self._large = LargeInputs(lambda: Sandbox(_set_up))
        self._free_bytes = MAX_WAITING_BYTES

    async def parse(self, path: str, data: bytes) -> Endpoint[Any]:
        if len(data) <= SMALL_BYTES:
            return _parse(path, data, None)
        if _HEADROOM * len(data) > self._free_bytes:
            raise RequestError("overloaded", "too many large bodies wait to be read; try later")
        self._free_bytes -= len(data)
        try:
            return await self._parse_in_child(path, data)
        finally:
            self._free_bytes += len(data)

    async def _parse_in_child(self, path: str, data: bytes) -> Endpoint[Any]:
        max_context = await self._max_context()
        call = await self._large.run(
            Line.of(len(data)), "body", _parse_large, path, data, max_context
        )
        if isinstance(call, ErrorEvent):
            raise call.as_error()
        return call


def _parse(path: str, data: bytes, max_context: int | None) -> Endpoint[Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise invalid("body", f"is not JSON: {first_line(error)}") from None
    if isinstance(body, dict) and max_context:
        _check_counts(body, max(max_context, MAX_COUNTED_TOKENS * ENDPOINTS[path].only_tokenizes))
    return read_call(path, body)


def _check_counts(body: Json, max_tokens: int) -> None:
    """Refuses a list that is too long by its length, before its items are read one by one."""
    for theirs, ours in _COUNTED.items():
        try:
            check_counts({ours: body.get(theirs)}, max_tokens)
        except RequestError as error:
            raise replace(error, field=theirs) from None


def _set_up() -> None:
    gc.disable()  # a child ends after one call, and collecting would double its time


def _parse_large(
    _: None, path: str, data: bytes, max_context: int | None
) -> Endpoint[Any] | ErrorEvent:
    """Gives the call with its lists and objects written out, each once for all the choices."""
    try:
        call = _parse(path, data, max_context)
    except RequestError as error:
        return ErrorEvent.of(error)
    written: dict[int, RawJson] = {}

    def write_out(request: Json) -> Json:
        parts = {name: part for name, part in request.items() if isinstance(part, list | dict)}
        for part in parts.values():
            if id(part) not in written:
                written[id(part)] = RawJson(dump_json(part))
        return request | {name: written[id(part)] for name, part in parts.items()}

    call.requests = list(map(write_out, call.requests))
    return call
