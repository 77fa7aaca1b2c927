"""The record that each process of a fleet publishes, and whether two of them fit together."""

import hashlib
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
NUMERICS = 3

RoleName = Literal["orchestrator", "draft", "target"]


@dataclass(frozen=True)
class Fingerprint:
    """Names all that decides a target's answers. Its text is in each `start` event.

    `weights` is a digest of the checkpoint, dtype and kind of device. Every release works it out
    in the same way, so a request that one release began can go on under another. `details` is a
    digest of all the rest, and means something only among fingerprints with the same numerics.
    """

    weights: str
    numerics: int = 1
    details: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        weights, numerics, details, *_ = *text.split("."), "", ""
        return cls(weights, int(numerics or 1), details)

    def can_follow(self, earlier: "Fingerprint") -> bool:
        """Whether a request that began under `earlier` may go on under this one."""
        is_upgrade = self.numerics != earlier.numerics
        return self.weights == earlier.weights and (is_upgrade or self.details == earlier.details)

    def __str__(self) -> str:
        if self.numerics == 1:
            return self.weights
        return f"{self.weights}.{self.numerics}.{self.details}".removesuffix(".")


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
    knows_tenants: bool = False  # an orchestrator that would not refuse `tenant` and `priority`
    knows_store: bool = False  # nor `store`
    knows_prediction: bool = False  # one that would not refuse `prediction`
    knows_origins: bool = False  # nor `return_origins`
    # The rest describes workers.
    fingerprint: str = ""  # only `Fingerprint.weights`, which older orchestrators compare too
    numerics: int = 1
    details: dict[str, str] = Field(default_factory=dict)  # such as its config and its kernel
    device: str = ""
    gpu: str = ""  # the card's name
    dtype: str = ""  # of its activations
    kernel: str = ""
    tuning: Tuning = Field(default_factory=Tuning)
    max_context: int = 0
    kv_tokens: int = 0
    free_kv_tokens: int = 0
    prefix_tokens: int = 0  # how many its prefix cache keeps
    scores_prompts: bool = False  # a target that can read a `ScoreJob`
    placement: Placement | None = None
    costs: CostCurve = UNMEASURED
    head: str = ""  # the name of a target's drafting head
    head_costs: CostCurve = UNMEASURED  # of one of its steps
    head_block: int = 0  # how deep a head guesses in one step, if it does so for a whole block
    tree_rows: int = 0  # a target's stated number of nearly free rows, to use in place of `costs`

    @property
    def whole_fingerprint(self) -> Fingerprint:
        digest = hashlib.sha256(str(sorted(self.details.items())).encode()).hexdigest()[:8]
        return Fingerprint(self.fingerprint, self.numerics, digest if self.details else "")

    def serves(self, target: ModelIdentity) -> bool:
        """Whether this member can work on requests for `target`."""
        if self.version != messages.VERSION or self.model.token_map != target.token_map:
            return False
        return self.role == "draft" or self.model.config == target.config


def new_name(role: RoleName) -> str:
    """Makes a member's name, which is unique to one start of a process."""
    return f"{role}-{secrets.token_hex(4)}"


def served_model(members: Iterable[Member]) -> ModelIdentity | None:
    """Gives the namespace's target model, if any member knows it."""
    return next((member.model for member in members if member.role != "draft"), None)


def check_fit(newcomer: Member, members: Iterable[Member]) -> None:
    """Refuses a member whose model is not the one that the namespace serves."""
    for other in members:
        if other.role == "draft" or other.name == newcomer.name:
            continue
        if newcomer.role == "draft":
            _check_drafter(newcomer.model, other.model)
        elif not newcomer.serves(other.model) or (
            newcomer.fingerprint and other.fingerprint not in ("", newcomer.fingerprint)
        ):
            raise FatalError(
                f"this namespace serves {other.model.name} ({other.name}), and "
                f"{newcomer.model.name} differs from it in configuration, tokenizer, weights or "
                "dtype; give every role the same target model, or use another namespace"
            )
        elif newcomer.numerics == other.numerics and newcomer.details and other.details:
            _check_details(newcomer, other)


def _check_details(newcomer: Member, other: Member) -> None:
    for name in newcomer.details | other.details:
        ours, theirs = (one.details.get(name, "the default") for one in (newcomer, other))
        if ours != theirs:
            raise FatalError(
                f"this target could answer otherwise than {other.name}: {name} is {ours} here, and "
                f"{theirs} there; make them the same, stop that one, or use another namespace"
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


def _check_drafter(drafter: ModelIdentity, target: ModelIdentity) -> None:
    """Refuses a drafter that neither has the target's tokens nor translates into them."""
    if drafter.token_map != target.token_map:
        raise DrafterRefusedError(
            f"{drafter.name} cannot draft for {target.name}: it was loaded for a target "
            "with other tokens"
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
