"""The fleet as a contender, through the Redis protocol like any client."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from redis.exceptions import RedisError

from common.errors import FatalError, first_line
from common.streams import Streams
from specfleet import protocol
from specfleet.bench.contender import AnswerError
from specfleet.bench.record import Sample
from specfleet.bench.workload import Body

_CANCEL_S = 2


@dataclass(frozen=True)
class FleetContender:
    streams: Streams
    fields: Mapping[str, str]

    async def answer(self, body: Body) -> Sample:
        # With a salt of its own, a request finds nothing in the prefix cache.
        request = {"cache_salt": secrets.token_hex(8), **body, **self.fields}
        try:
            return await self._answer(request)
        except (RedisError, FatalError) as error:
            raise AnswerError(first_line(error)) from error

    async def _answer(self, request: Body) -> Sample:
        sample, sent_at = Sample(), time.perf_counter()
        request_id = await protocol.submit(self.streams, request)
        try:
            async for event in protocol.read_events(self.streams, request_id):
                sample.seconds = time.perf_counter() - sent_at
                if event["type"] == "tokens" and event["token_ids"]:
                    sample.arrivals.append((sample.seconds, len(event["token_ids"])))
        except asyncio.CancelledError:
            # Left running, it would slow whoever is next.
            with suppress(RedisError, TimeoutError):
                await asyncio.wait_for(protocol.cancel(self.streams, request_id), _CANCEL_S)
            raise
        if event["type"] == "error":
            raise AnswerError(f"{event['message']} ({event['code']})")
        sample.text, sample.token_ids = event["text"], event["token_ids"]
        sample.prompt_tokens, sample.stats = event["usage"]["prompt_tokens"], event["stats"]
        return sample
