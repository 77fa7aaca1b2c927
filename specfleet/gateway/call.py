"""One call that was accepted: it sends its requests to a fleet, and answers from their events."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from specfleet.gateway.endpoints.answer import Answer, Streamable
from specfleet.gateway.endpoints.base import Endpoint
from specfleet.gateway.fleets import Fleet
from specfleet.gateway.relay import Relay
from specfleet.gateway.response import EventStream, Respond, json_response
from specfleet.gateway.tenants import Caller
from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import Event


@dataclass
class Call:
    """A body that has passed the gateway's checks, and the fleet that is ready for it."""

    endpoint: Endpoint[Any]
    fleet: Fleet
    caller: Caller
    traceparent: str | None
    closing: asyncio.Event
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    async def serve(self, respond: Respond) -> None:
        """No status goes out until every request has started, or one has failed."""
        with self.relay() as relay:
            await self.send(relay)
            await relay.until_started()
            answer = self.endpoint.answer(self.id, self.fleet.record)
            await respond(await self.response(answer, relay, aiter(relay)))
            if self.endpoint.only_tokenizes:  # such calls are many, and nobody comes back for them
                await relay.forget()

    def relay(self) -> Relay:
        size = len(self.endpoint.requests)
        return Relay(self.fleet.session, size, self.closing, self.endpoint.reword)

    async def send(self, relay: Relay) -> None:
        for index, request in enumerate(self.endpoint.requests):
            request_id = f"{self.id}.{index}" if index else self.id
            await relay.send({"traceparent": self.traceparent, "id": request_id} | request)

    async def response(
        self, answer: Answer, relay: Relay, events: AsyncIterator[tuple[int, Event]]
    ) -> Response:
        if self.endpoint.is_stream:
            assert isinstance(answer, Streamable)
            return EventStream(_stream(answer, events), answer.keep_alive)
        async for index, event in events:
            answer.note(index, event)
        return json_response(answer.encode_whole(relay.dones))


async def _stream(
    answer: Streamable, events: AsyncIterator[tuple[int, Event]]
) -> AsyncIterator[bytes]:
    try:
        async for index, event in events:
            if data := b"".join(answer.stream(index, event)):
                yield data
    except RequestError as error:
        yield b"".join(answer.fail(error))
