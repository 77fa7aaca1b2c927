"""What each orchestrator publishes of its requests, for `specfleet top`. It holds no text."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from specfleet_common.protocol.keys import Lane
from specfleet_common.protocol.member import Member
from specfleet_common.redis.streams import Streams
from specfleet_common.telemetry.profile import Profile, Setup


@dataclass
class LiveRequest:
    """The progress of one request."""

    id: str
    trace_id: str
    lane: Lane
    sent_at: float  # seconds since the epoch
    is_running: bool = False
    prompt_tokens: int = 0
    tokens: int = 0
    rounds: int = 0
    offered: int = 0  # guesses that the target came to...
    accepted: int = 0  # ...and those that it agreed with


@dataclass
class LiveView:
    """One orchestrator's requests and recent rates."""

    orchestrator: str
    running: dict[str, int] = field(default_factory=dict)  # by lane
    requests: list[LiveRequest] = field(default_factory=list)  # the first few, running ones first
    # Over the last few seconds.
    tokens_per_s: float = 0.0
    rounds_per_s: float = 0.0
    offered: list[int] = field(default_factory=list)  # by depth
    accepted: list[int] = field(default_factory=list)
    # Over the last few seconds in which it had requests. An earlier release gives none.
    profile: Profile | None = None
    setup: Setup = field(default_factory=Setup)
    idle_s: float = 0.0  # since then, if that is longer ago than the rates go back


_view = TypeAdapter(LiveView)


async def publish(streams: Streams, view: LiveView, ttl_s: float) -> None:
    key = streams.keys.live(view.orchestrator)
    await streams.write(("SET", key, _view.dump_json(view), "PX", round(1000 * ttl_s)))


async def withdraw(streams: Streams, orchestrator: str) -> None:
    await streams.redis.delete(streams.keys.live(orchestrator))


async def read_views(streams: Streams, members: Iterable[Member]) -> list[LiveView]:
    keys = [streams.keys.live(one.name) for one in members if one.role == "orchestrator"]
    records = await streams.redis.mget(keys) if keys else []
    return [_view.validate_json(record) for record in records if record]
