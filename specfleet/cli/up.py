"""`specfleet up`: a local fleet that serves until it is stopped."""

import asyncio
import shlex
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated

import structlog
from typer import Option

from specfleet.cli import flags
from specfleet.local import signals
from specfleet.local.data_dir import data_folder
from specfleet.local.launcher import local_fleet
from specfleet.local.private_redis import find_server
from specfleet_common.errors import FatalError
from specfleet_common.redis.connection import without_secrets
from specfleet_common.settings import GatewaySettings, Settings

# Someone is waiting at a terminal, and what does not end in time goes on at the next start.
_DRAIN_S = 3.0

log = structlog.get_logger()


@flags.with_settings(flags.UP)
def up(
    settings: Settings,
    targets: Annotated[int, Option(min=1, help="Target workers to start.")] = 1,
    drafts: flags.Drafts = 1,
    redis_port: Annotated[
        int, Option(min=0, max=65535, help="For the private Redis; another if it is taken.")
    ] = 6379,
) -> None:
    """Run a whole fleet on this machine."""
    with suppress(signals.Stopped):
        signals.run(_up(settings, num_targets=targets, num_drafts=drafts, redis_port=redis_port))


async def _up(settings: Settings, *, num_targets: int, num_drafts: int, redis_port: int) -> None:
    changes: dict[str, object] = {"gateway": _with_free_port(settings.gateway)}
    if "drain_s" not in settings.model_fields_set:
        changes["drain_s"] = _DRAIN_S
    is_ours = settings.redis_url is None and find_server()
    with data_folder(settings) if is_ours else nullcontext() as folder:
        async with local_fleet(
            settings.model_copy(update=changes),
            num_targets=num_targets,
            num_drafts=num_drafts,
            redis_port=redis_port,
            redis_folder=folder,
            is_service=True,
        ) as fleet:
            print(_directions(fleet.settings, folder), flush=True)
            await fleet.watch(asyncio.Event().wait())


def _with_free_port(gateway: GatewaySettings) -> GatewaySettings:
    """Moves the gateway to a free port if its own is taken, unless the user chose that one."""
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
    url = shlex.quote(without_secrets(settings.redis_url or ""))
    namespace = settings.namespace
    where = f"--redis-url {url}" + (f" --namespace {namespace}" if namespace != "specfleet" else "")
    host, port = settings.gateway.host, settings.gateway.port
    gateway = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    kept = f"\nRequests and results are kept in {folder}" if folder else ""
    return f"""
The fleet is ready on {url} (Ctrl-C stops it).
The playground is at {gateway}/
OpenAI clients can use {gateway}/v1 and Anthropic's {gateway}{kept}

  specfleet generate {where} 'Why is the sky blue?'
  specfleet status {where}
  redis-cli -u {url} XADD {namespace}:requests '*' id demo prompt 'Paris is' max_tokens 16
  redis-cli -u {url} XREAD BLOCK 0 STREAMS {namespace}:results:demo 0
"""
