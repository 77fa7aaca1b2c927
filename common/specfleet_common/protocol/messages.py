"""What orchestrators and workers send each other, as versioned msgpack."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgpack
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.errors import ErrorCode, cause, field_path, first_line, quote
from specfleet_common.protocol.share import Share
from specfleet_common.protocol.unpacking import unpack
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Draws, Logprobs, PromptScore

VERSION = 1

Count = Annotated[int, Field(ge=0)]


class MessageError(Exception):
    """An inbox entry that this release cannot read."""


class Header(BaseModel):
    """What every message has. Unknown fields are ignored, so an optional one needs no version."""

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
    share: Share | None = None  # with a base of 0, unless the owner is of an earlier release
    bulk: bool = False  # it gives way to other jobs
    quarantined: bool = Field(False, alias="alone")  # it runs in a pass of its own
    ahead: bool = False  # the worker may go on after its reply


class DraftJob(Job):
    """Asks a drafter for a tree under the context's last token."""

    type: Literal["draft"] = "draft"
    limits: TreeLimits


class VerifyJob(Job):
    """Asks a target which path of a tree it accepts."""

    type: Literal["verify"] = "verify"
    tree: TokenTree
    draws: list[Draws] = []
    head_limits: TreeLimits | None = None  # asks its head for the next tree, under the bonus


class ScoreJob(Job):
    """Asks a target for the scores of the context's tokens from `start` on, or the first of them.

    Only a target whose record has `scores_prompts` can read it.
    """

    type: Literal["score"] = "score"
    start: Annotated[int, Field(ge=1)]
    num_top: Count


class Release(Header):
    """Tells a worker to forget a request."""

    type: Literal["release"] = "release"


class Reply(Header):
    """What a worker says about one job."""

    worker: str
    held_s: float = 0.0  # from the job's arrival
    busy_s: float = 0.0  # the part of that in its passes
    left_jobs: bool = False  # its pass had no room for some jobs, so their replies come later


class Drafted(Reply):
    """A drafter's tree."""

    type: Literal["drafted"] = "drafted"
    tree: TokenTree
    draws: list[Draws] = []
    first_guess: Count | None = None  # the drafter's own at the root, even if it got no row


class Ahead(Reply):
    """A wider tree under the same root, sent after each step of drafting ahead."""

    type: Literal["ahead"] = "ahead"
    tree: TokenTree


class Started(Reply):
    """Says that a quarantined job is about to run, so that a death can be laid to it."""

    type: Literal["started"] = "started"


class Verified(Reply):
    """A target's verdict: the accepted path, and the token after it."""

    type: Literal["verified"] = "verified"
    path: list[Count]
    bonus: Count
    logprobs: list[Logprobs] = []
    cached_tokens: Count = 0  # found in the prefix cache
    # With `head_limits`, unless the head had nothing to say:
    next_tree: TokenTree | None = None  # under the bonus
    first_guess: Count | None = None  # the head's, at the bonus, even if it got no row
    head_s: float = 0.0  # its time, which is within `held_s` and outside `busy_s`


class Scored(Reply):
    """The scores of some tokens, the first of which is at its job's `start`."""

    type: Literal["scored"] = "scored"
    scores: list[PromptScore]
    cached_tokens: Count = 0  # found in the prefix cache, so far


class Miss(Reply):
    """Says that the worker lacks the job's base, and needs the whole context."""

    type: Literal["miss"] = "miss"


class Failed(Reply):
    """Says that a job raised an error."""

    type: Literal["failed"] = "failed"
    reason: str
    code: ErrorCode = "internal"  # any other is that of the request's grammar


Message = (
    DraftJob
    | VerifyJob
    | ScoreJob
    | Release
    | Drafted
    | Ahead
    | Started
    | Verified
    | Scored
    | Miss
    | Failed
)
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
