"""What orchestrators and workers send each other, as versioned msgpack."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgpack
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.errors import cause, field_path, first_line, quote
from specfleet_common.protocol.unpacking import unpack
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Draws, Logprobs

VERSION = 1

Count = Annotated[int, Field(ge=0)]


class MessageError(Exception):
    """An inbox entry that this release cannot read."""


class Header(BaseModel):
    """Unknown fields are ignored, so adding an optional one needs no new version."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    request: str  # the entry id, which unlike a user's id is never used twice
    owner: str  # the orchestrator, and so the inbox for the reply
    round: int
    traceparent: str


class Job(Header):
    """Work on a context: the `base` tokens that the worker already holds, then `tokens`."""

    base: Count
    tokens: list[Count]
    setup: RequestSetup | None = None  # with a base of 0
    bulk: bool = False  # it gives way to other jobs
    quarantined: bool = Field(False, alias="alone")  # it runs in a pass of its own
    ahead: bool = False  # the worker may go on after its reply


class DraftJob(Job):
    type: Literal["draft"] = "draft"
    limits: TreeLimits


class VerifyJob(Job):
    type: Literal["verify"] = "verify"
    tree: TokenTree
    draws: list[Draws] = []


class Release(Header):
    type: Literal["release"] = "release"


class Reply(Header):
    worker: str
    held_s: float = 0.0  # from the job's arrival
    busy_s: float = 0.0  # the part of that in its passes


class Drafted(Reply):
    type: Literal["drafted"] = "drafted"
    tree: TokenTree
    draws: list[Draws] = []
    first_guess: Count | None = None  # the drafter's own at the root, even if it got no row


class Ahead(Reply):
    """Follows `Drafted` after each further step: a wider tree under the same root."""

    type: Literal["ahead"] = "ahead"
    tree: TokenTree


class Started(Reply):
    """Comes before the work on a job that runs alone."""

    type: Literal["started"] = "started"


class Verified(Reply):
    type: Literal["verified"] = "verified"
    path: list[Count]
    bonus: Count
    logprobs: list[Logprobs] = []
    cached_tokens: Count = 0  # found in the prefix cache


class Miss(Reply):
    """The worker lacks the job's base, and needs the whole context."""

    type: Literal["miss"] = "miss"


class Failed(Reply):
    type: Literal["failed"] = "failed"
    reason: str


Message = DraftJob | VerifyJob | Release | Drafted | Ahead | Started | Verified | Miss | Failed
_batch = TypeAdapter(list[Annotated[Message, Field(discriminator="type")]])


def encode(messages: Sequence[Header]) -> bytes:
    """Messages that are encoded together arrive together, and so share a pass."""
    body = {"version": VERSION, "messages": [message.model_dump() for message in messages]}
    data: bytes = msgpack.packb(body)
    return data


def decode(data: bytes) -> list[Message]:
    try:
        body = unpack(data)
    except (ValueError, msgpack.UnpackException) as error:
        raise MessageError(f"not msgpack: {first_line(error)}") from None
    version = body.get("version") if isinstance(body, dict) else None
    if version != VERSION:
        raise MessageError(f"version {quote(version)}, and this release reads {VERSION}")
    try:
        return _batch.validate_python(body.get("messages"))
    except ValidationError as error:
        detail = error.errors()[0]
        raise MessageError(f"messages{field_path(detail)}: {cause(detail)}") from None
