"""A role's /metrics, /health and /ready, served from threads so that a long pass delays none."""

import asyncio
import errno
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

import structlog
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from redis.exceptions import RedisError

from specfleet_common.errors import FatalError, first_line
from specfleet_common.redis.connection import connect
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings

# Histogram buckets for anything from a GPU's pass to a long answer on a CPU.
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# A worker's event loop stands still during a pass, but no pass takes this long.
STUCK_S = 300.0
_PORTS_TO_TRY = 64

log = structlog.get_logger()
# Prometheus does without these, which would double the number of counters.
disable_created_metrics()  # type: ignore[no-untyped-call]

Readiness = Callable[[Streams], Awaitable[str | None]]  # says why the role is not ready


class Monitor:
    """A role's registry of metrics, and the HTTP server for them and for its health."""

    def __init__(self, settings: Settings, role: str) -> None:
        self.registry = CollectorRegistry()
        self.url = ""  # until it serves
        # One that waits to replace a member is ready, or a rolling update would never stop that.
        self.is_standing_by = False
        self._settings = settings
        self._role = role
        self._turned_at = time.monotonic()

    @contextmanager
    def serving(self, readiness: Readiness) -> Iterator[None]:
        """Serves meanwhile. Enter it on the role's event loop, which /health reports on."""
        host, port = self._settings.metrics_host, self._settings.metrics_port
        if port is None:
            yield
            return
        ProcessCollector(registry=self.registry)
        with _listen(host, port, partial(self._answer, readiness)) as server:
            if host in ("0.0.0.0", "::"):
                host = socket.gethostname()
            host = f"[{host}]" if ":" in host else host
            self.url = f"http://{host}:{server.server_address[1]}/metrics"
            log.info("serving metrics", url=self.url)
            threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
            pulse = asyncio.create_task(self._pulse())
            try:
                yield
            finally:
                pulse.cancel()
                server.shutdown()

    async def _pulse(self) -> None:
        while True:
            self._turned_at = time.monotonic()
            await asyncio.sleep(1)

    def _answer(self, readiness: Readiness, path: str) -> tuple[int, bytes]:
        if path == "/metrics":
            return 200, generate_latest(self.registry)
        if path not in ("/health", "/ready"):
            return 404, b"try /metrics, /health or /ready\n"
        problem = None
        if (still_s := time.monotonic() - self._turned_at) > STUCK_S:
            problem = f"the {self._role} has been stuck for {still_s:.0f} s"
        elif path == "/ready" and not self.is_standing_by:
            problem = asyncio.run(self._why_not_ready(readiness))
        return 503 if problem else 200, f"{problem or 'ok'}\n".encode()

    async def _why_not_ready(self, readiness: Readiness) -> str | None:
        try:
            async with connect(self._settings) as streams:
                return await readiness(streams)
        except (FatalError, RedisError) as error:
            return first_line(error)


def membership(name: str) -> Readiness:
    """Makes the check by which a member is ready while the others can see it."""

    async def check(streams: Streams) -> str | None:
        is_listed = await streams.redis.exists(streams.keys.member(name))
        return None if is_listed else f"{name} is not in the fleet"

    return check


def _listen(host: str, port: int, answer: Callable[[str], tuple[int, bytes]]) -> ThreadingTCPServer:
    """Roles on one machine share their settings, so each takes the first port that is free."""

    class Server(ThreadingTCPServer):
        """A server with a thread for each caller."""

        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: Any, client_address: Any) -> None:
            log.debug("a probe failed", exc_info=True)  # mostly a caller that gave up

    class Handler(BaseHTTPRequestHandler):
        """Answers GET with plain text."""

        timeout = 10

        def do_GET(self) -> None:
            status, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    last = min(port + _PORTS_TO_TRY - 1, 65535)
    for candidate in range(port, last + 1):
        try:
            return Server((host, candidate), Handler)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise FatalError(
                    f"cannot serve metrics on {host}:{candidate}: {error.strerror}"
                ) from None
    raise FatalError(f"cannot serve metrics on {host}: ports {port} to {last} are taken")
