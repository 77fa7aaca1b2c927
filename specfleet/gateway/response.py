"""Answers over HTTP, whole or as server-sent events, for as long as the caller listens."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from specfleet.gateway.endpoints.errors import HttpError
from specfleet.gateway.endpoints.messages.endpoint import MessagesEndpoint
from specfleet_common.errors import RequestError

Respond = Callable[[Response], Awaitable[None]]

# Clients and proxies give up on a stream that is silent for a minute or so.
KEEP_ALIVE_S = 10.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the pieces back
]


def is_anthropic(scope: Scope) -> bool:
    """Whether a call is in Anthropic's dialect. Both have `/v1/models`, so there a header tells."""
    is_models = scope["path"].startswith("/v1/models")
    has_header = "anthropic-version" in Headers(scope=scope)
    return scope["path"].startswith(MessagesEndpoint.path) or (is_models and has_header)


def error_response(scope: Scope, error: HttpError | RequestError) -> Response:
    refusal = error if isinstance(error, HttpError) else HttpError.of(error)
    status, body = refusal.for_anthropic() if is_anthropic(scope) else refusal.for_openai()
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if isinstance(error, RequestError) and error.retryable:
        headers["retry-after"] = "1"
    return JSONResponse(body, status, headers)


def json_response(data: bytes) -> Response:
    return Response(data, media_type="application/json")


class WhileListening(Response):
    """Runs `work`, which gives the real response to its argument. A hang-up cancels it."""

    def __init__(self, call_id: str, work: Callable[[Respond], Awaitable[None]]) -> None:
        super().__init__()
        self._call_id = call_id
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(response: Response) -> None:
            response.headers["x-request-id"] = response.headers["request-id"] = self._call_id
            await response(scope, receive, send)

        async def answer() -> None:
            try:
                await self._work(respond)
            except RequestError as error:
                await respond(error_response(scope, error))

        answering = asyncio.create_task(answer())
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            answering.cancel()  # leaving its relay cancels the requests
            await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()


class EventStream(Response):
    """Server-sent events, with `keep_alive` in each long silence."""

    def __init__(self, events: AsyncIterator[bytes], keep_alive: bytes) -> None:
        super().__init__()
        self.raw_headers = list(_STREAM_HEADERS)
        self._events = events
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_silent = True

        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def break_silences() -> None:
            nonlocal is_silent
            while self._keep_alive:
                is_silent = True
                await asyncio.sleep(KEEP_ALIVE_S)
                if is_silent:
                    await write(self._keep_alive)

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keeping_alive = asyncio.create_task(break_silences())
        try:
            async for event in self._events:
                is_silent = False
                await write(event)
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body"})


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
