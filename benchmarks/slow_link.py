"""A TCP proxy that delays everything by a fixed time, as a distant machine would."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


@asynccontextmanager
async def slow_link(redis_url: str, one_way_s: float) -> AsyncIterator[str]:
    """Yields the URL by which that Redis is `one_way_s` away."""
    redis, loop = urlsplit(redis_url), asyncio.get_running_loop()

    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await source.read(2**16):
                loop.call_later(one_way_s, sink.write, data)
        loop.call_later(one_way_s, sink.close)

    async def serve(from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        from_server, server = await asyncio.open_connection(redis.hostname, redis.port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(carry(from_client, server), carry(from_server, client))

    proxy = await asyncio.start_server(serve, "127.0.0.1", 0)
    try:
        yield f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    finally:
        proxy.close()
