"""`specfleet status`: the fleet now."""

from typing import Any

from rich.table import Table

from specfleet.console.terminal import plain_console, plain_table, printable
from specfleet_common.protocol.member import Member, is_ready
from specfleet_common.protocol.tuning import Tuning
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings

Status = dict[str, Any]

_ORDER = ("orchestrator", "target", "draft")


async def read_status(settings: Settings) -> Status:
    async with connect(settings) as streams:
        return await status_of(streams, await Registry(streams).members())


async def status_of(streams: Streams, members: list[Member]) -> Status:
    members = sorted(members, key=lambda member: _ORDER.index(member.role))
    return {
        "ready": is_ready(members),
        "namespace": streams.keys.namespace,
        "backlog": await streams.redis.xlen(streams.keys.requests),
        "batch_backlog": await streams.redis.xlen(streams.keys.batch),
        "members": [member.model_dump() | {"model": member.model.name} for member in members],
    }


def print_status(status: Status) -> None:
    console = plain_console()
    console.print(headline(status))
    if status["members"]:
        console.print(member_table(status))
    for member in status["members"]:
        for line in Tuning(**member["tuning"]).warnings(member["name"]):
            console.print(printable(line), soft_wrap=True)


def headline(status: Status) -> str:
    members = status["members"]
    missing = [role for role in _ORDER[:2] if all(member["role"] != role for member in members)]
    cause = f"no {' and no '.join(missing)}" if missing else "the target has another model"
    state = "ready" if status["ready"] else f"not ready ({cause})"
    bulk = f", and {status['batch_backlog']} in the bulk lane" if status["batch_backlog"] else ""
    return f"{status['namespace']}: {state}, {status['backlog']} queued or running{bulk}"


def member_table(status: Status) -> Table:
    table = plain_table("member", ">pid", "model", "runs on", ">load", ">KV used")
    table.columns[0].no_wrap = True
    for member in status["members"]:
        size = member["kv_tokens"]
        runs_on = f"{member['device']} {member['kernel']}", str(Tuning(**member["tuning"]))
        table.add_row(
            printable(member["name"]),
            str(member["pid"]),
            printable(member["model"]),
            printable(", ".join(filter(None, runs_on))),
            str(member["load"]),
            f"{1 - member['free_kv_tokens'] / size:.1%}" if size else "",
        )
    return table
