"""`specfleet status`: the fleet now."""

import json

from specfleet.cli import flags
from specfleet.console.status import FleetStatus, read_status
from specfleet.console.terminal import plain_console, printable
from specfleet.local import signals
from specfleet_common.redis.connection import connect
from specfleet_common.settings import Settings


@flags.with_settings({})
def status(settings: Settings, as_json: flags.AsJson = False) -> None:
    """Show the fleet's members, and whether a request would be served."""
    fleet = signals.run(_read(settings))
    if as_json:
        print(json.dumps(fleet.as_json()))
        return
    console = plain_console()
    console.print(fleet.headline())
    if fleet.members:
        console.print(fleet.member_table())
    for member in fleet.members:
        for line in member.tuning.warnings(member.name):
            console.print(printable(line), soft_wrap=True)


async def _read(settings: Settings) -> FleetStatus:
    async with connect(settings) as streams:
        return await read_status(streams)
