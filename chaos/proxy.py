"""A TCP proxy between the roles and Redis, whose connections can be cut."""

import asyncio
import random
import threading
from contextlib import suppress
from dataclasses import dataclass


@dataclass(eq=False)
class _Link:
    """One connection through the proxy."""

    client: asyncio.StreamWriter
    server: asyncio.StreamWriter
    is_deaf: bool = False

    def cut(self) -> None:
        self.client.transport.abort()
        self.server.transport.abort()


class Proxy:
    """A proxy on a free port, served by threads."""

    def __init__(self, redis_port: int) -> None:
        self.redis_port = redis_port
        self._links: list[_Link] = []
        self._loop = asyncio.new_event_loop()
        server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port: int = server.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def cut(self, rng: random.Random, share: float, deaf_s: float) -> None:
        """For `deaf_s` before the cut, Redis carries out commands and its replies are lost."""

        def cut() -> None:
            for link in self._links:
                if rng.random() < share:
                    link.is_deaf = True
                    self._loop.call_later(deaf_s, link.cut)

        self._loop.call_soon_threadsafe(cut)

    async def _serve(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        try:
            from_server, server = await asyncio.open_connection("127.0.0.1", self.redis_port)
        except OSError:
            client.transport.abort()
            return
        self._links.append(link := _Link(client, server))
        await asyncio.gather(_copy(link, from_client, server), _copy(link, from_server, client))
        self._links.remove(link)


async def _copy(link: _Link, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(2**16):
            if not (link.is_deaf and writer is link.client):
                writer.write(data)
                await writer.drain()
    link.cut()
