"""The client for ordinary code: the asynchronous one, on a thread of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from typing import Any, Self, TypeVar, Unpack

from specfleet.client.asynchronous import AsyncClient, AsyncStream
from specfleet.client.fields import Chat, Fields
from specfleet.client.results import Model, Piece, Result

_EXIT_S = 5.0

T = TypeVar("T")


class Stream:
    """An answer's pieces."""

    def __init__(self, client: "Client", stream: AsyncStream) -> None:
        self.id = stream.id
        # Holding the client keeps its thread alive.
        self._client = client
        self._thread = client._thread()
        self._stream = stream
        self._thread.wait_for(stream.__aenter__())

    def result(self) -> Result:
        """Reads on to the end, and gives the whole answer."""
        return self._thread.wait_for(self._stream.result())

    def close(self) -> None:
        """Stops reading. An unfinished request is cancelled, unless you chose its id."""
        if self._thread.is_serving:
            self._thread.wait_for(self._stream.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            return self._thread.wait_for(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


class Client:
    """Sends requests to a running fleet. It connects at the first, and threads may share it."""

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        namespace: str | None = None,
        connect_timeout_s: float = 10.0,
    ) -> None:
        self._client = AsyncClient(
            redis_url, namespace=namespace, connect_timeout_s=connect_timeout_s
        )
        self._running: _LoopThread | None = None
        self._starting = threading.Lock()

    def generate(self, chat: Chat = None, /, **fields: Unpack[Fields]) -> Result:
        """Gives a whole answer. `chat` is a user's message or a list; `prompt=` is raw text."""
        return self._thread().wait_for(self._client.generate(chat, **fields))

    def stream(self, chat: Chat = None, /, **fields: Unpack[Fields]) -> Stream:
        return Stream(self, self._client.stream(chat, **fields))

    def parse(self, model: type[Model], chat: Chat = None, /, **fields: Unpack[Fields]) -> Model:
        """Holds the answer to the schema of a pydantic model, and gives an instance of it."""
        return self._thread().wait_for(self._client.parse(model, chat, **fields))

    def resume(self, id: str) -> Stream:
        """Streams a request that is queued, running or still kept, from its first piece."""
        return Stream(self, self._client.resume(id))

    def cancel(self, id: str) -> None:
        """Ends a request with the finish reason `cancelled`. An unknown id does nothing."""
        self._thread().wait_for(self._client.cancel(id))

    def close(self) -> None:
        if self._running:
            self._running.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _thread(self) -> "_LoopThread":
        with self._starting:
            if not (self._running and self._running.is_serving):
                self._running = _LoopThread(self._client)
                weakref.finalize(self, self._running.stop)  # it also runs at exit
            return self._running


class _LoopThread:
    """A thread that runs the client's event loop. The caller's may have one, as in a notebook."""

    def __init__(self, client: AsyncClient) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._stopped = asyncio.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, args=[client], daemon=True)
        self._thread.start()

    @property
    def is_serving(self) -> bool:
        """Whether the thread runs. A forked child has this object, but not its thread."""
        return not self._is_stopping and self._pid == os.getpid()

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        if not self.is_serving:
            work.close()
            raise RuntimeError("the client is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise RuntimeError("the client is closed") from None
        finally:
            future.cancel()  # after Ctrl-C, which reaches only this thread

    def stop(self) -> None:
        if self.is_serving:
            self._is_stopping = True
            self._loop.call_soon_threadsafe(self._stopped.set)
            if threading.current_thread() is not self._thread:  # the collector runs anywhere
                self._thread.join(_EXIT_S)

    def _run(self, client: AsyncClient) -> None:
        async def serve() -> None:
            async with client:
                await self._stopped.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())
