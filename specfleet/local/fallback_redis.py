"""fakeredis's TCP server, made fit for a fleet, for machines that have no Redis."""

import select
import socket
from typing import Any

from fakeredis._clients._tcp_server import TCPFakeRequestHandler, TcpFakeServer


class _PatientWriter:
    """The handler's socket does not block, so a plain write cuts a large reply short."""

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
    disable_nagle_algorithm = True  # with it, a round waits 40 ms for an acknowledgement

    def setup(self) -> None:
        super().setup()
        writer: Any = _PatientWriter(self.connection)
        self.writer.writer = writer


class FallbackRedis(TcpFakeServer):
    request_queue_size = 512

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port))
        self.RequestHandlerClass = _Handler
        self.daemon_threads = True
