"""How a worker names a request, and what it reports of a pass."""

from typing import NamedTuple

from specfleet_common.protocol.messages import Header, Job


class RequestKey(NamedTuple):
    """A request's name on a worker. After a takeover it has another owner, and so starts anew."""

    owner: str
    request: str


def key_of(message: Header) -> RequestKey:
    return RequestKey(message.owner, message.request)


class PassPart(NamedTuple):
    """One job's rows in a pass."""

    job: Job
    num_rows: int
    is_prefill: bool


class Pass(NamedTuple):
    """A finished pass, with the times of `time.time_ns`."""

    parts: list[PassPart]
    num_rows: int
    started_ns: int
    ended_ns: int
