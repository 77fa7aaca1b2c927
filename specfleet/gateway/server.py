"""Runs the gateway's HTTP server until it is cancelled, and then lets open calls end."""

import asyncio
import ipaddress
import logging
import math
import socket
from contextlib import AbstractContextManager, nullcontext

import structlog
import uvicorn
from opentelemetry.trace import Tracer

from specfleet.client.session import Session
from specfleet.gateway.app import create_app
from specfleet.gateway.observer import GatewayObserver
from specfleet.gateway.relay import PATIENCE_S
from specfleet_common.errors import FatalError
from specfleet_common.redis.connection import connect
from specfleet_common.settings import Settings

_BACKLOG = 2048
# Longer than clients keep an idle connection, or one would now and then reuse what we just closed.
_KEEP_ALIVE_S = 75
# After the drain, for callers to take their error.
_LAST_WORDS_S = 2

log = structlog.get_logger()


class _Server(uvicorn.Server):
    """uvicorn's server, without its signal handlers."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # ours cancel `serve`


class _IntoOurLog(logging.Handler):
    """A handler that passes uvicorn's warnings to our log."""

    def emit(self, record: logging.LogRecord) -> None:
        report = log.error if record.levelno >= logging.ERROR else log.warning
        report(record.getMessage().strip(), exc_info=record.exc_info)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise FatalError(
            f"the gateway cannot listen on {host}:{port}: {cause}; choose another --host or --port"
        ) from None
    # Connections inherit it. Without it, a small piece can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve(settings: Settings, listener: socket.socket, tracer: Tracer) -> None:
    server_log = logging.getLogger("uvicorn")
    server_log.handlers = [_IntoOurLog(logging.WARNING)]
    server_log.propagate = False
    async with connect(settings) as streams, Session(streams, patience_s=PATIENCE_S) as session:
        closing = asyncio.Event()
        app = GatewayObserver(create_app(session, settings.api_key, closing), settings, tracer)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(settings.drain_s) + _LAST_WORDS_S,
        )
        with app.running():
            host, port = listener.getsockname()[:2]
            if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
                log.warning("anyone who reaches the gateway can use it; set SPECFLEET_API_KEY")
            log.info("ready", url=f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            server = _Server(config)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.shield(serving)
            finally:
                server.should_exit = True
                try:
                    await asyncio.wait([serving], timeout=settings.drain_s)
                finally:  # also after a second signal
                    closing.set()
                    await serving
