"""Answers one call over HTTP, whole or as server-sent events, for as long as its caller listens."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from specfleet.client.session import Session
from specfleet.gateway.answers import Answer, error_answer
from specfleet.gateway.endpoints.base import Endpoint
from specfleet.gateway.relay import Relay
from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import Event, Json, StartEvent

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the pieces back
]


def error_response(error: RequestError) -> Response:
    status, body = error_answer(error)
    return JSONResponse(body, status, {"retry-after": "1"} if error.retryable else None)


class CallResponse(Response):
    """The response to one call. Its status waits until every request has started, or one failed."""

    def __init__(
        self, session: Session, call: Endpoint[Any], traceparent: str | None, closing: asyncio.Event
    ) -> None:
        super().__init__()
        self._session = session
        self._call = call
        self._traceparent = traceparent
        self._closing = closing
        self._id = uuid.uuid4().hex

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            answering.cancel()  # leaving its relay cancels the requests
            await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        requests = self._call.requests
        try:
            with Relay(self._session, len(requests), self._closing) as relay:
                for index, request in enumerate(requests):
                    request_id = f"{self._id}.{index}" if index else self._id
                    await relay.send({"traceparent": self._traceparent, "id": request_id} | request)
                early = await self._until_started(relay)
                start = early[0][1]
                assert isinstance(start, StartEvent)
                answer = Answer(self._call, self._id, start)
                if self._call.body.stream:
                    await _send_events(send, self._id, self._chunks(relay, answer, early))
                    return
                while not relay.is_done:
                    await relay.next_event()
            response: Response = JSONResponse(answer.whole(relay.dones))
        except RequestError as error:
            response = error_response(self._call.reword(error))
        response.headers["x-request-id"] = self._id
        await response(scope, receive, send)

    async def _until_started(self, relay: Relay) -> list[tuple[int, Event]]:
        events = []
        num_waiting = len(self._call.requests)
        while num_waiting:
            events.append(await relay.next_event())
            num_waiting -= isinstance(events[-1][1], StartEvent)
        # OpenAI's own client takes the choices to open in the order of their indices.
        return sorted(events, key=lambda pair: pair[0])

    async def _chunks(
        self, relay: Relay, answer: Answer, early: list[tuple[int, Event]]
    ) -> AsyncIterator[Json | None]:
        for index, event in early:
            yield answer.chunk(index, event)
        try:
            while not relay.is_done:
                yield answer.chunk(*await relay.next_event())
        except RequestError as error:
            yield error_answer(self._call.reword(error))[1]
            return
        if self._call.body.stream_options.include_usage:
            yield answer.usage_chunk(relay.dones)


async def _send_events(send: Send, request_id: str, chunks: AsyncIterator[Json | None]) -> None:
    async def send_data(data: str) -> None:
        body = f"data: {data}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})

    headers = [*_STREAM_HEADERS, (b"x-request-id", request_id.encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    async for chunk in chunks:
        if chunk:
            # In ASCII, because some clients also split lines at U+2028 and the like.
            await send_data(json.dumps(chunk, separators=(",", ":")))
    await send_data("[DONE]")
    await send({"type": "http.response.body"})


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
