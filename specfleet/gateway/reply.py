"""Answers one call over HTTP, whole or as server-sent events, for as long as its caller listens."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from common.errors import RequestError
from common.streams import Streams
from specfleet.gateway.answers import Answer, error_answer
from specfleet.gateway.relay import Relay, relayed
from specfleet.gateway.translate import Call, Json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the pieces back
]


def error_response(error: RequestError) -> Response:
    status, body = error_answer(error)
    return JSONResponse(body, status, {"retry-after": "1"} if error.retryable else None)


class Reply(Response):
    """Chooses its status only when the fleet has started every request, or refused one."""

    def __init__(self, streams: Streams, call: Call) -> None:
        super().__init__()
        self._streams, self._call = streams, call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            answering.cancel()
            await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with relayed(self._streams, self._call.requests) as relay:
                early = await self._until_started(relay)
                start = early[0][1]
                answer = Answer(self._call, relay.ids[0], start["model"], start["fingerprint"])
                if self._call.body.stream:
                    await _send_events(send, relay.ids[0], self._chunks(relay, answer, early))
                    response = None
                else:
                    while not relay.is_done:
                        await relay.next_event()
                    headers = {"x-request-id": relay.ids[0]}
                    response = JSONResponse(answer.whole(relay.dones), headers=headers)
        except RequestError as error:
            response = error_response(self._call.reword(error))
        # The end of a response counts as a hang-up, so it has to follow the relay's clean-up.
        if response:
            await response(scope, receive, send)
        else:
            await send({"type": "http.response.body"})

    async def _until_started(self, relay: Relay) -> list[tuple[int, Json]]:
        events, num_waiting = [], len(self._call.requests)
        while num_waiting:
            events.append(await relay.next_event())
            num_waiting -= events[-1][1]["type"] == "start"
        return events

    async def _chunks(
        self, relay: Relay, answer: Answer, early: list[tuple[int, Json]]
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


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
