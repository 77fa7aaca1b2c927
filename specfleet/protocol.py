"""The client's side of the Redis protocol: send a request, read its events, cancel it."""

import json
import os
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

from common.errors import FatalError
from common.streams import Streams, persist

_JSON_FIELDS = ("token_ids", "logprobs", "usage", "stats", "retryable", "seed", "prompt_tokens")


async def submit(streams: Streams, request: Mapping[str, Any]) -> str:
    """Returns the entry id, which is the request's id because it is given no other."""
    body = json.dumps({**request, "id": None})
    return os.fsdecode(await streams.redis.xadd(streams.keys.requests, {"json": body}))


async def cancel(streams: Streams, request_id: str) -> None:
    await streams.redis.xadd(streams.keys.cancel, {"id": request_id})


async def read_events(streams: Streams, request_id: str) -> AsyncIterator[dict[str, Any]]:
    """Each event with its values decoded, up to `done` or `error`."""
    key, cursor = streams.keys.results(request_id), "0"
    while True:
        entries = await persist(partial(streams.read, key, cursor, block=True))
        if not entries and await persist(partial(_is_lost, streams, request_id)):
            raise FatalError("Redis has lost the request and its result; send it again")
        for entry in entries:
            cursor, fields = entry.id, entry.text()
            yield {k: json.loads(v) if k in _JSON_FIELDS else v for k, v in fields.items()}
            if fields["type"] in ("done", "error"):
                return


async def _is_lost(streams: Streams, request_id: str) -> bool:
    """In this order, because an entry goes only after its result is there."""
    redis, keys = streams.redis, streams.keys
    waiting = await redis.xrange(keys.requests, request_id, request_id)
    return not waiting and not await redis.exists(keys.results(request_id))
