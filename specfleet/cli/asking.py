"""What `generate` and `chat` share: their common options, and a fleet to ask."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import structlog
from typer import Context, Option

from specfleet.client.session import Session
from specfleet.local.launcher import local_fleet
from specfleet_common.protocol.member import is_ready
from specfleet_common.protocol.request import Request
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.settings import Settings

System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int | None, Option(help="Default: the rest of the context.")]
Temperature = Annotated[float | None, Option(help="0 is greedy; at most 2.")]
TopK = Annotated[int | None, Option(help="Sample from the k likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample from this much probability.")]
MinP = Annotated[float | None, Option(help="Drop tokens this unlike the top.")]
PresencePenalty = Annotated[float | None, Option(help="From -2 to 2.")]
RepetitionPenalty = Annotated[float | None, Option(help="1 is none.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same answer.")]
Speculation = Annotated[str, Option(help="auto or off.")]
Tenant = Annotated[str | None, Option(help="Whose share of the fleet it uses.")]

log = structlog.get_logger()
T = TypeVar("T")


def request_fields(context: Context) -> dict[str, Any]:
    """Gives the command's options that are named after a field of a request."""
    return {name: value for name, value in context.params.items() if name in Request.model_fields}


async def with_session(
    settings: Settings, num_drafts: int, work: Callable[[Session], Awaitable[T]]
) -> T:
    """Does `work` on the fleet at the Redis URL. With none, a private fleet runs for that long."""
    if settings.redis_url:
        return await _connected(settings, work)
    async with local_fleet(settings, num_drafts=num_drafts) as fleet:
        return await fleet.watch(_connected(fleet.settings, work))


async def _connected(settings: Settings, work: Callable[[Session], Awaitable[T]]) -> T:
    async with connect(settings) as streams, Session(streams) as session:
        members = await Registry(streams).members()
        wanted = settings.target
        served = {member.model.name for member in members if member.role != "draft"}
        if served and "model_name" in wanted.model_fields_set and wanted.model_name not in served:
            log.warning("that fleet has its own model", served=min(served), asked=wanted.model_name)
        if not is_ready(members):
            log.warning("waiting for an orchestrator and a target", namespace=settings.namespace)
        return await work(session)
