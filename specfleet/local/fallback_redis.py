"""fakeredis's TCP server, made fit for a fleet, for machines that have no Redis."""

import select
import socket
from typing import Any

from fakeredis._clients._tcp_server import TCPFakeRequestHandler, TcpFakeServer


class _PatientWriter:
    """A writer that waits for room. The socket does not block, so a plain one cuts replies."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._connection.send(rest) :]
            except BlockingIOError:
                select.select([], [self._connection], [])

    def flush(self) -> None:
        pass


class _Handler(TCPFakeRequestHandler):
    """fakeredis's handler of one connection, with replies that are prompt and whole."""

    disable_nagle_algorithm = True  # with it, a round waits 40 ms for an acknowledgement

    def setup(self) -> None:
        super().setup()
        writer: Any = _PatientWriter(self.connection)
        self.writer.writer = writer


class FallbackRedis(TcpFakeServer):
    """A Redis stand-in on a local port. It is slower, and keeps nothing on disk."""

    request_queue_size = 512

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port))
        self.RequestHandlerClass = _Handler
        self.daemon_threads = True
