"""The record that each process of a fleet publishes, and whether two of them fit together."""

import os
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, Field

from specfleet_common.drafting.costs import UNMEASURED, CostCurve
from specfleet_common.errors import DrafterRefusedError, FatalError
from specfleet_common.model.card import ModelIdentity
from specfleet_common.protocol import messages
from specfleet_common.protocol.placement import Placement
from specfleet_common.protocol.tuning import Tuning

# Raised by each release that can change the last bit of a logit, or what a fingerprint covers.
NUMERICS = 1

RoleName = Literal["orchestrator", "draft", "target"]


@dataclass(frozen=True)
class Fingerprint:
    """Names all that decides a target's answers. Its text is in each `start` event.

    `weights` is a digest of the checkpoint, dtype and kind of device. Every release works it out
    in the same way, so a request that one release began can go on under another.
    """

    weights: str
    numerics: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        weights, _, numerics = text.partition(".")
        return cls(weights, int(numerics or 1))

    def __str__(self) -> str:
        return self.weights if self.numerics == 1 else f"{self.weights}.{self.numerics}"


class Member(BaseModel):
    """One process of a fleet, as it describes itself in each heartbeat."""

    name: str
    role: RoleName
    model: ModelIdentity
    pid: int = Field(default_factory=os.getpid)
    host: str = Field(default_factory=socket.gethostname)
    version: int = messages.VERSION
    load: int = 0  # requests that it holds
    metrics_url: str = ""
    # The rest describes workers.
    fingerprint: str = ""  # only `Fingerprint.weights`, which older orchestrators compare too
    numerics: int = 1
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
    costs: CostCurve = UNMEASURED
    tree_rows: int = 0  # a target's stated number of nearly free rows, to use in place of `costs`

    def serves(self, target: ModelIdentity) -> bool:
        """Whether this member can work on requests for `target`."""
        if self.version != messages.VERSION or self.model.token_map != target.token_map:
            return False
        return self.role == "draft" or self.model.config == target.config


def new_name(role: RoleName) -> str:
    """Makes a member's name, which is unique to one start of a process."""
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


def must_outlast(newcomer: Member, members: Iterable[Member]) -> list[str]:
    """Names the targets that must leave before `newcomer` joins: those with other numerics.

    A request that moved back and forth between the two could not be repeated on either.
    """
    return [
        other.name
        for other in members
        if newcomer.role == other.role == "target" and other.numerics != newcomer.numerics
    ]


def check_drafter(drafter: ModelIdentity, target: ModelIdentity) -> None:
    """Refuses a drafter whose tokenizer is not the target's."""
    if drafter.token_map != target.token_map:
        raise DrafterRefusedError(
            f"{drafter.name} cannot draft for {target.name}: their tokenizers map tokens "
            "to different ids; choose a drafter of the target's family"
        )


def is_ready(members: list[Member]) -> bool:
    """Whether a request would be served: an orchestrator is up, and a target for its model."""
    return any(
        target.serves(orchestrator.model)
        for orchestrator in members
        if orchestrator.role == "orchestrator"
        for target in members
        if target.role == "target"
    )
