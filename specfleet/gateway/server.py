"""Runs the gateway's HTTP server until it is cancelled, and then lets open calls end."""

import asyncio
import ipaddress
import json
import logging
import math
import socket
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from functools import partial

import structlog
import uvicorn
from opentelemetry.trace import Tracer
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from specfleet.client.session import Session
from specfleet.gateway.app import create_app
from specfleet.gateway.fleets import Fleets
from specfleet.gateway.observer import GatewayObserver
from specfleet.gateway.relay import PATIENCE_S
from specfleet.gateway.tenants import Tenants
from specfleet_common.errors import FatalError
from specfleet_common.protocol.keys import Keys
from specfleet_common.redis.connection import connect
from specfleet_common.redis.streams import Streams
from specfleet_common.setting_lists import split_list
from specfleet_common.settings import Settings
from specfleet_common.telemetry.monitoring import Monitor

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
    namespaces = split_list(settings.gateway.namespaces) or [settings.namespace]
    async with AsyncExitStack() as stack:
        fleets = Fleets([await _open_session(stack, settings, name) for name in namespaces])
        tenants = Tenants(settings)
        monitor = Monitor(settings, "gateway")
        closing = asyncio.Event()
        app = _with_cors(create_app(fleets, tenants, monitor.registry, closing), settings)
        config = uvicorn.Config(
            GatewayObserver(app, monitor.registry, tracer),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(settings.drain_s) + _LAST_WORDS_S,
        )
        with monitor.serving(partial(_why_not_ready, namespaces)):
            host, port = listener.getsockname()[:2]
            if not (tenants.is_guarded or ipaddress.ip_address(host).is_loopback):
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


async def _open_session(stack: AsyncExitStack, settings: Settings, namespace: str) -> Session:
    connecting = connect(settings.model_copy(update={"namespace": namespace}))
    streams = await stack.enter_async_context(connecting)
    return await stack.enter_async_context(Session(streams, patience_s=PATIENCE_S))


def _with_cors(app: ASGIApp, settings: Settings) -> ASGIApp:
    if not (origins := split_list(settings.gateway.cors_origins)):
        return app
    return CORSMiddleware(
        app,
        allow_origins=list(map(_as_browsers_write, origins)),
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )


def _as_browsers_write(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


async def _why_not_ready(namespaces: list[str], streams: Streams) -> str | None:
    records = [await streams.redis.get(Keys(name).fleet) for name in namespaces]
    is_ready = any(json.loads(record)["ready"] for record in records if record)
    return None if is_ready else "the fleet has no orchestrator or no target"
