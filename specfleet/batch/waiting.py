"""Finds out why a batch is getting no answers."""

from specfleet_common.protocol.member import is_ready
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.streams import Streams


async def reason_to_wait(streams: Streams, num_out: int, *, is_stalled: bool) -> str | None:
    """Names what holds up a batch with `num_out` requests out, if it is not their own length."""
    if not is_ready(await Registry(streams).members()):
        return "waiting for an orchestrator and a target"
    if not is_stalled:
        return None
    reasons = []
    if num_interactive := await streams.redis.xlen(streams.keys.requests):
        reasons.append(f"interactive requests go first ({num_interactive} now)")
    if (num_others := await streams.redis.xlen(streams.keys.batch) - num_out) > 0:
        reasons.append(f"other bulk requests are queued too ({num_others} now)")
    return "waiting for room: " + ", and ".join(reasons) if reasons else None
