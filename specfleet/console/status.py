"""A fleet's members and queues at one moment, as `status` and `top` show them."""

from dataclasses import dataclass
from typing import Any

from rich.table import Table

from specfleet.console.terminal import plain_table, printable
from specfleet_common.protocol.member import Member, is_ready
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.streams import Streams

_ORDER = ("orchestrator", "target", "draft")


@dataclass(frozen=True)
class FleetStatus:
    """Who is in a fleet, and how many requests are queued or running in each lane."""

    namespace: str
    backlog: int
    batch_backlog: int
    members: list[Member]

    def as_json(self) -> dict[str, Any]:
        members = [member.model_dump() | {"model": member.model.name} for member in self.members]
        return {"ready": is_ready(self.members), **vars(self), "members": members}

    def headline(self) -> str:
        missing = [role for role in _ORDER[:2] if all(m.role != role for m in self.members)]
        cause = f"no {' and no '.join(missing)}" if missing else "the target has another model"
        state = "ready" if is_ready(self.members) else f"not ready ({cause})"
        bulk = f", and {self.batch_backlog} in the bulk lane" if self.batch_backlog else ""
        return f"{self.namespace}: {state}, {self.backlog} queued or running{bulk}"

    def member_table(self) -> Table:
        table = plain_table("member", ">pid", "model", "runs on", ">load", ">KV used")
        table.columns[0].no_wrap = True
        for member in self.members:
            runs_on = f"{member.device} {member.kernel}", str(member.tuning)
            head = f", with the head {member.head}" if member.head else ""
            if member.head == member.model.name:
                head = ", with its own head"
            table.add_row(
                printable(member.name),
                str(member.pid),
                printable(member.model.name + head),
                printable(", ".join(filter(None, runs_on))),
                str(member.load),
                f"{1 - member.free_kv_tokens / member.kv_tokens:.1%}" if member.kv_tokens else "",
            )
        return table


async def read_status(streams: Streams) -> FleetStatus:
    members = sorted(await Registry(streams).members(), key=lambda one: _ORDER.index(one.role))
    backlog = await streams.redis.xlen(streams.keys.requests)
    batch_backlog = await streams.redis.xlen(streams.keys.batch)
    return FleetStatus(streams.keys.namespace, backlog, batch_backlog, members)
