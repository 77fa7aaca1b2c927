"""The fleet as a contender, through the Redis protocol like any client."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from specfleet.bench.contenders.base import AnswerError
from specfleet.bench.contenders.salts import Salts
from specfleet.bench.record import Sample
from specfleet.bench.workload import Body
from specfleet.client.session import Session
from specfleet_common.protocol.events import DoneEvent, ErrorEvent, TokensEvent


@dataclass(frozen=True)
class FleetContender:
    """One of the fleet's modes: a session, and the fields that it adds to every request."""

    session: Session
    fields: Mapping[str, str]
    salts: Salts = field(default_factory=Salts)

    async def answer(self, body: Body) -> Sample:
        request = {**self.salts.salted(body), **self.fields}
        sample = Sample()
        sent_at = time.perf_counter()
        with await self.session.send(request) as remote:
            async for event in remote:
                sample.seconds = time.perf_counter() - sent_at
                if isinstance(event, TokensEvent) and event.token_ids:
                    sample.arrivals.append((sample.seconds, len(event.token_ids)))
        if isinstance(event, ErrorEvent):
            raise AnswerError(f"{event.message} ({event.code})")
        assert isinstance(event, DoneEvent)
        sample.text, sample.token_ids = event.text, event.token_ids
        sample.prompt_tokens = event.usage["prompt_tokens"]
        sample.stats = event.stats
        return sample
