"""Who is in the fleet: each member keeps one expiring record alive."""

import os
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from common import messages
from common.costs import UNKNOWN, Costs
from common.errors import DrafterRefusedError, FatalError
from common.model_card import ModelIdentity
from common.placement import Placement
from common.streams import Streams
from common.tuning import Tuning

HEARTBEAT_S = 1.0
_LEFT_TTL_S = 60

Role = Literal["orchestrator", "draft", "target"]


class Member(BaseModel):
    name: str
    role: Role
    model: ModelIdentity
    pid: int = Field(default_factory=os.getpid)
    host: str = Field(default_factory=socket.gethostname)
    version: int = messages.VERSION
    load: int = 0  # requests that it holds
    metrics_url: str = ""
    # The rest describes workers.
    fingerprint: str = ""  # the weights, and how they are rounded
    device: str = ""
    gpu: str = ""  # the card's name
    dtype: str = ""  # of its activations
    kernel: str = ""
    tuning: Tuning = Field(default_factory=Tuning)
    max_context: int = 0
    kv_tokens: int = 0
    free_kv_tokens: int = 0
    prefix_tokens: int = 0  # how many its prefix cache keeps
    placement: Placement | None = None
    costs: Costs = UNKNOWN
    tree_rows: int = 0  # a target's stated number of nearly free rows, to use in place of `costs`

    def serves(self, target: ModelIdentity) -> bool:
        """Whether this member can work on requests for `target`."""
        if self.version != messages.VERSION or self.model.token_map != target.token_map:
            return False
        return self.role == "draft" or self.model.config == target.config


def new_name(role: Role) -> str:
    """Unique to one start of a process."""
    return f"{role}-{secrets.token_hex(4)}"


def check_fit(newcomer: Member, members: Iterable[Member]) -> None:
    """Refuses a member whose model is not the one that the namespace serves."""
    for other in members:
        if other.role == "draft" or other.name == newcomer.name:
            continue
        if newcomer.role == "draft":
            check_drafter(newcomer.model, other.model)
        elif not newcomer.serves(other.model) or (
            newcomer.fingerprint and other.fingerprint not in ("", newcomer.fingerprint)
        ):
            raise FatalError(
                f"this namespace serves {other.model.name} ({other.name}), and "
                f"{newcomer.model.name} differs from it in configuration, tokenizer, weights or "
                "dtype; give every role the same target model, or use another namespace"
            )


def check_drafter(drafter: ModelIdentity, target: ModelIdentity) -> None:
    if drafter.token_map != target.token_map:
        raise DrafterRefusedError(
            f"{drafter.name} cannot draft for {target.name}: their tokenizers map tokens "
            "to different ids; choose a drafter of the target's family"
        )


class Registry:
    def __init__(self, streams: Streams) -> None:
        self._redis = streams.redis
        self._keys = streams.keys

    async def announce(self, member: Member, ttl_s: float) -> None:
        pipeline, ttl_ms = self._redis.pipeline(), round(1000 * ttl_s)
        pipeline.set(self._keys.member(member.name), member.model_dump_json(), px=ttl_ms)
        pipeline.sadd(self._keys.members, member.name)
        # The set lasts as long as its longest-lived member.
        pipeline.pexpire(self._keys.members, ttl_ms, nx=True)
        pipeline.pexpire(self._keys.members, ttl_ms, gt=True)
        await pipeline.execute()

    async def leave(self, name: str, *, was_stopped: bool = False) -> None:
        """`was_stopped` tells the owners of a worker's unfinished jobs that they are blameless."""
        pipeline = self._redis.pipeline()
        if was_stopped:
            pipeline.set(self._keys.member(f"{name}:stopped"), 1, ex=_LEFT_TTL_S)
        pipeline.delete(self._keys.member(name), self._keys.inbox(name))
        pipeline.srem(self._keys.members, name)
        await pipeline.execute()

    async def was_stopped(self, name: str) -> bool:
        return bool(await self._redis.exists(self._keys.member(f"{name}:stopped")))

    async def members(self) -> list[Member]:
        names = sorted(os.fsdecode(name) for name in await self._redis.smembers(self._keys.members))
        records = await self._redis.mget([self._keys.member(n) for n in names]) if names else []
        members = []
        for name, record in zip(names, records, strict=True):
            if record is None:
                await self._redis.srem(self._keys.members, name)
                continue
            with suppress(ValidationError):  # a role that only a later release knows
                members.append(Member.model_validate_json(record))
        return members


def is_ready(members: list[Member]) -> bool:
    """Whether a request would be served."""
    return any(
        target.serves(orchestrator.model)
        for orchestrator in members
        if orchestrator.role == "orchestrator"
        for target in members
        if target.role == "target"
    )
