"""The client's side of the Redis protocol: send a request, read its events, cancel it."""

import json
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

from common.streams import Streams, persist

_JSON_FIELDS = ("token_ids", "usage", "stats", "retryable", "seed", "prompt_tokens")


async def submit(streams: Streams, request: Mapping[str, Any]) -> str:
    """Returns the request's id."""
    entry_id = await streams.redis.xadd(streams.keys.requests, {"json": json.dumps(request)})
    return str(
        request.get("id") or (entry_id.decode() if isinstance(entry_id, bytes) else entry_id)
    )


async def cancel(streams: Streams, request_id: str) -> None:
    await streams.redis.xadd(streams.keys.cancel, {"id": request_id})


async def read_events(streams: Streams, request_id: str) -> AsyncIterator[dict[str, Any]]:
    """Each event with its values decoded, up to `done` or `error`."""
    key, cursor = streams.keys.results(request_id), "0"
    while True:
        for entry in await persist(partial(streams.read, key, cursor, block=True)):
            cursor, fields = entry.id, entry.text()
            yield {k: json.loads(v) if k in _JSON_FIELDS else v for k, v in fields.items()}
            if fields["type"] in ("done", "error"):
                return
