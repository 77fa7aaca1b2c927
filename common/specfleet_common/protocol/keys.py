"""The name of every Redis key, and of every entry in the queue."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

GROUP = "orchestrators"


class Lane(StrEnum):
    """One of the two request streams. The values are those of metrics and spans."""

    INTERACTIVE = "interactive"
    BULK = "batch"


@dataclass(frozen=True)
class EntryKey:
    """Names one queued entry. Unlike a user's id, or an entry id alone, it is used only once.

    The exception is a failover, when both primaries may give out the same id.
    """

    lane: Lane
    id: str  # as XADD gave it

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Reads the form that events and key names have. None if `text` is anything else."""
        found = re.fullmatch(r"(batch:)?([0-9]+-[0-9]+)", text)
        return cls(Lane.BULK if found[1] else Lane.INTERACTIVE, found[2]) if found else None

    def __str__(self) -> str:
        return f"batch:{self.id}" if self.lane is Lane.BULK else self.id


class Keys:
    """The names of one namespace's keys."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.requests = f"{namespace}:requests"
        self.batch = f"{namespace}:requests:batch"
        self.cancel = f"{namespace}:cancel"
        self.fleet = f"{namespace}:fleet"
        self.members = f"{namespace}:members"
        self.claims = f"{namespace}:claims"

    def lane(self, lane: Lane) -> str:
        return self.batch if lane is Lane.BULK else self.requests

    def member(self, name: str) -> str:
        return f"{self.namespace}:member:{name}"

    def lifeline(self, name: str) -> str:
        return f"{self.namespace}:lifeline:{name}"

    def inbox(self, name: str) -> str:
        return f"{self.namespace}:inbox:{name}"

    def replies(self, name: str) -> str:
        return f"{self.namespace}:replies:{name}"

    def deaths(self, entry: EntryKey) -> str:
        return f"{self.namespace}:deaths:{entry}"

    def live(self, orchestrator: str) -> str:
        return f"{self.namespace}:live:{orchestrator}"

    def attachment(self, request_id: str) -> str:
        """Names what a client keeps beside a result. It is given the result's expiry."""
        return f"{self.namespace}:attachment:{request_id}"

    def results(self, request_id: str | EntryKey) -> str:
        return f"{self.namespace}:results:{request_id}"
