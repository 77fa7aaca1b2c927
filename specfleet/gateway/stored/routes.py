"""The Responses API's routes: create, retrieve or resume, cancel and delete."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from specfleet.gateway.call import Call
from specfleet.gateway.endpoints.errors import HttpError
from specfleet.gateway.endpoints.responses.answer import ID_PREFIX, ResponseAnswer
from specfleet.gateway.endpoints.responses.conversation import Piece, Recall, join_pieces, said
from specfleet.gateway.endpoints.responses.endpoint import ResponsesEndpoint
from specfleet.gateway.fleets import Fleets
from specfleet.gateway.relay import Relay
from specfleet.gateway.response import EventStream, Respond, WhileListening, json_response
from specfleet.gateway.stored.record import StoredResponse
from specfleet.gateway.tenants import Caller
from specfleet_common.errors import RequestError, invalid, quote, too_large
from specfleet_common.protocol.entry import MAX_ENTRY_BYTES
from specfleet_common.protocol.events import DoneEvent, ErrorEvent, Event, Json

# A background call waits so long for the fleet's checks, to give a refusal its status.
_ADMISSION_S = 1.0
_CANCEL_S, _POLL_S = 10.0, 0.05
# A reader that found its result gone would send the request again.
_LAST_READS_S = 5
_QUERY = [
    {"name": "stream", "in": "query", "schema": {"type": "boolean"}},
    {"name": "starting_after", "in": "query", "schema": {"type": "integer", "minimum": -1}},
]


class StoredResponses:
    """The responses of all the gateway's fleets. A caller finds only its own."""

    def __init__(self, fleets: Fleets, closing: asyncio.Event) -> None:
        self._fleets = fleets
        self._closing = closing

    def add_routes(self, router: APIRouter) -> None:
        path = ResponsesEndpoint.path + "/{response_id}"
        router.get(path, openapi_extra={"parameters": _QUERY})(self.retrieve_response)
        router.post(f"{path}/cancel")(self.cancel_response)
        router.delete(path)(self.delete_response)

    async def create(self, call: Call, endpoint: ResponsesEndpoint) -> Response:
        parts: list[Piece] = []
        for part in endpoint.parts:
            parts += await self._recall(part, call.caller) if isinstance(part, Recall) else [part]
        endpoint.set_conversation(conversation := join_pieces(parts))
        if len(conversation) > MAX_ENTRY_BYTES:
            raise too_large("input", f"the conversation has over {MAX_ENTRY_BYTES} bytes")
        return WhileListening(call.id, partial(_serve, call, endpoint, conversation))

    async def retrieve_response(self, response_id: str, request: Request) -> Response:
        """Gives a response as it stands or, with `stream`, its events."""
        is_stream, starting_after = _read_query(request)
        stored = await self._named(response_id, request)
        if not is_stream:
            return await _as_it_stands(stored)

        async def resume(respond: Respond) -> None:
            with Relay(stored.session, 1, self._closing) as relay:
                relay.follow(stored.session.resume(stored.call_id))
                await respond(_resumable_stream(stored, relay, starting_after))

        return WhileListening(stored.call_id, resume)

    async def cancel_response(self, response_id: str, request: Request) -> Response:
        """Ends a background response. One that has ended stays as it is."""
        stored = await self._named(response_id, request)
        if not stored.setup.is_background:
            raise invalid("response_id", "only a background response can be cancelled")
        if not (await stored.ending() or await _cancel(stored)):
            raise RequestError("unavailable", "it is cancelled, but no fleet has ended it yet")
        return await _as_it_stands(stored)

    async def delete_response(self, response_id: str, request: Request) -> Json:
        """Deletes a response, and cancels it if it has not ended."""
        stored = await self._named(response_id, request)
        is_running = not await stored.ending()
        if is_running:
            await _cancel(stored)
        await stored.delete(_LAST_READS_S * is_running)
        return {"id": response_id, "object": "response", "deleted": True}

    async def _named(self, response_id: str, request: Request) -> StoredResponse:
        call_id = response_id.removeprefix(ID_PREFIX)
        return await self._find(Recall("response_id", response_id, call_id), request.state.caller)

    async def _find(self, wanted: Recall, caller: Caller) -> StoredResponse:
        for fleet in self._fleets.all:
            if stored := await StoredResponse.find(fleet.session, wanted.call_id, caller.owner):
                return stored
        raise _not_found(wanted)

    async def _recall(self, wanted: Recall, caller: Caller) -> list[Piece]:
        """Gives the messages that fill a gap in a conversation."""
        stored = await self._find(wanted, caller)
        if not isinstance(done := await stored.ending(), DoneEvent):
            problem = "has failed" if done else "has not ended yet"
            raise invalid(wanted.field, f"{quote(wanted.name)} {problem}")
        before = b"[]" if wanted.item_ids else await stored.conversation()
        if before is None or (output := said(done, wanted)) is None:
            raise _not_found(wanted)
        return [output] if wanted.item_ids else [before, output]


async def _serve(
    call: Call, endpoint: ResponsesEndpoint, conversation: bytes, respond: Respond
) -> None:
    answer = endpoint.answer(call.id, call.fleet.record)
    is_background = answer.setup.is_background
    primary = call.fleet.session.streams.primary

    async def save() -> StoredResponse:
        entry = relay.remotes[0].entry
        stored = StoredResponse(call.fleet.session, call.id, answer.setup, entry)
        if endpoint.is_stored:
            await stored.save(call.caller.owner, conversation)
        return stored

    async def events() -> AsyncIterator[tuple[int, Event]]:
        async for index, event in relay:
            if isinstance(event, DoneEvent) and primary.num_breaks != num_breaks:
                await save()  # Redis may have lost the record
            yield index, event

    with call.relay() as relay:
        await call.send(relay)
        with suppress(TimeoutError):
            async with asyncio.timeout(_ADMISSION_S if is_background else None):
                await relay.until_started()
        num_breaks = primary.num_breaks
        stored = await save()
        if not is_background:
            await respond(await call.response(answer, relay, events()))
            return
        # Not sooner, or a caller that left would leave a response that nobody can find.
        relay.remotes[0].keep()
        if endpoint.is_stream:
            await respond(_resumable_stream(stored, events(), -1))
        else:
            await respond(json_response(answer.encode_whole()))


def _resumable_stream(
    stored: StoredResponse, events: Relay | AsyncIterator[tuple[int, Event]], starting_after: int
) -> Response:
    answer = ResponseAnswer(stored.call_id, stored.setup, starting_after)

    async def stream() -> AsyncIterator[bytes]:
        yield b"".join(answer.open())
        try:
            async for index, event in events:
                if data := b"".join(answer.stream(index, event)):
                    yield data
        except RequestError as error:
            ending = None
            with suppress(RequestError):
                ending = await stored.ending()
            # Only an error that Redis holds is the response's. Any other is this reading's.
            has_failed = isinstance(ending, ErrorEvent) and ending.code == error.code
            yield b"".join(answer.fail(error) if has_failed else answer.break_off(error))

    return EventStream(stream(), answer.keep_alive)


async def _as_it_stands(stored: StoredResponse) -> Response:
    answer = ResponseAnswer(stored.call_id, stored.setup)
    async for event in stored.events():
        answer.note(0, event)
    return json_response(answer.encode_whole())


async def _cancel(stored: StoredResponse) -> bool:
    """Cancels a response, and waits a while for its end. Returns whether that came."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_CANCEL_S):
            await stored.session.cancel(stored.call_id)
            while not await stored.ending():
                await asyncio.sleep(_POLL_S)
            return True
    return False


def _read_query(request: Request) -> tuple[bool, int]:
    stream = request.query_params.get("stream", "false").lower()
    if stream not in ("true", "false", "1", "0"):
        raise invalid("stream", f"should be true or false, got {quote(stream)}")
    if not re.fullmatch(
        "-1|[0-9]{1,99}", after := request.query_params.get("starting_after", "-1")
    ):
        raise invalid("starting_after", f"should be an event's sequence_number, got {quote(after)}")
    return stream in ("true", "1"), int(after)


def _not_found(wanted: Recall) -> HttpError:
    problem = f"{wanted.field}: {quote(wanted.name)} is unknown, or was not stored, or has expired"
    code = "previous_response_not_found" if wanted.field == "previous_response_id" else "not_found"
    return HttpError(404, code, problem, wanted.field)
