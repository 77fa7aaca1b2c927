"""`specfleet status`: the fleet now."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from common.registry import Registry, is_ready
from common.settings import Settings
from common.streams import connect

_ORDER = ("orchestrator", "target", "draft")


async def read_status(settings: Settings) -> dict[str, Any]:
    async with connect(settings) as streams:
        members = await Registry(streams).members()
        backlog = await streams.redis.xlen(streams.keys.requests)
    members.sort(key=lambda member: _ORDER.index(member.role))
    return {
        "ready": is_ready(members),
        "namespace": settings.namespace,
        "backlog": backlog,
        "members": [member.model_dump() | {"model": member.model.name} for member in members],
    }


def print_status(status: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    members = status["members"]
    missing = [role for role in _ORDER[:2] if all(member["role"] != role for member in members)]
    cause = f"no {' and no '.join(missing)}" if missing else "the target has another model"
    state = "ready" if status["ready"] else f"not ready ({cause})"
    console.print(f"{status['namespace']}: {state}, {status['backlog']} queued or running")
    if not members:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in ("member", "pid", "model", "runs on", "load", "KV used"):
        table.add_column(column, overflow="fold")
    for member in members:
        size = member["kv_tokens"]
        table.add_row(
            member["name"],
            str(member["pid"]),
            member["model"],
            f"{member['device']} {member['kernel']}",
            str(member["load"]),
            f"{1 - member['free_kv_tokens'] / size:.0%}" if size else "",
        )
    console.print(table)
