"""`specfleet up`: a local fleet that serves until it is stopped."""

import asyncio
import shlex

from common.settings import Settings
from common.streams import without_secrets
from specfleet.launcher import local_fleet


async def up(settings: Settings, *, num_targets: int, num_drafts: int, redis_port: int) -> None:
    async with local_fleet(
        settings,
        num_targets=num_targets,
        num_drafts=num_drafts,
        redis_port=redis_port,
        log_requests=True,
    ) as fleet:
        print(_directions(fleet.settings), flush=True)
        await fleet.watch(asyncio.Event().wait())


def _directions(settings: Settings) -> str:
    url, namespace = shlex.quote(without_secrets(settings.redis_url or "")), settings.namespace
    flags = f"--redis-url {url}" + (f" --namespace {namespace}" if namespace != "specfleet" else "")
    return f"""
The fleet is ready on {url} (Ctrl-C stops it). Try:

  specfleet generate {flags} 'Why is the sky blue?'
  specfleet status {flags}
  redis-cli -u {url} XADD {namespace}:requests '*' id demo prompt 'Paris is' max_tokens 16
  redis-cli -u {url} XREAD BLOCK 0 STREAMS {namespace}:results:demo 0
"""
