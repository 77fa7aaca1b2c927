"""`specfleet up`: a local fleet that serves until it is stopped."""

import asyncio
import shlex
from contextlib import AsyncExitStack
from pathlib import Path

import structlog

from specfleet.local.data_dir import data_folder
from specfleet.local.launcher import local_fleet
from specfleet.local.private_redis import find_server
from specfleet_common.errors import FatalError
from specfleet_common.redis.connection import without_secrets
from specfleet_common.settings import GatewaySettings, Settings

# Someone is waiting at a terminal, and what does not end in time goes on at the next start.
_DRAIN_S = 3.0

log = structlog.get_logger()


async def up(settings: Settings, *, num_targets: int, num_drafts: int, redis_port: int) -> None:
    changes: dict[str, object] = {"gateway": _with_free_port(settings.gateway)}
    if "drain_s" not in settings.model_fields_set:
        changes["drain_s"] = _DRAIN_S
    async with AsyncExitStack() as stack:
        is_ours = settings.redis_url is None and find_server()
        folder = stack.enter_context(data_folder(settings)) if is_ours else None
        starting = local_fleet(
            settings.model_copy(update=changes),
            num_targets=num_targets,
            num_drafts=num_drafts,
            redis_port=redis_port,
            redis_folder=folder,
            is_service=True,
        )
        fleet = await stack.enter_async_context(starting)
        print(_directions(fleet.settings, folder), flush=True)
        await fleet.watch(asyncio.Event().wait())


def _with_free_port(gateway: GatewaySettings) -> GatewaySettings:
    """A port that the user chose is never swapped for another."""
    from specfleet.gateway.server import listen

    try:
        probe = listen(gateway.host, gateway.port)
    except FatalError:
        if "port" in gateway.model_fields_set:
            raise
        probe = listen(gateway.host, 0)
        log.warning(f"port {gateway.port} is taken, so the gateway is on {probe.getsockname()[1]}")
    with probe:
        return gateway.model_copy(update={"port": probe.getsockname()[1]})


def _directions(settings: Settings, folder: Path | None) -> str:
    url, namespace = shlex.quote(without_secrets(settings.redis_url or "")), settings.namespace
    flags = f"--redis-url {url}" + (f" --namespace {namespace}" if namespace != "specfleet" else "")
    host, port = settings.gateway.host, settings.gateway.port
    gateway = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    kept = f"\nRequests and results are kept in {folder}" if folder else ""
    return f"""
The fleet is ready on {url} (Ctrl-C stops it).
OpenAI clients can use {gateway}{kept}

  specfleet generate {flags} 'Why is the sky blue?'
  specfleet status {flags}
  redis-cli -u {url} XADD {namespace}:requests '*' id demo prompt 'Paris is' max_tokens 16
  redis-cli -u {url} XREAD BLOCK 0 STREAMS {namespace}:results:demo 0
"""
