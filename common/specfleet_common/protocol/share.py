"""Whose a request is, for those who share out slots, rows and KV."""

import re
from dataclasses import dataclass
from typing import Self

from specfleet_common.protocol.request import Request

_CHOICE_NUMBER = re.compile(r"\.[0-9]+$")


@dataclass(frozen=True)
class Share:
    """A request's place in the sharing: tenants first, and then each tenant's calls."""

    tenant: str
    call: str  # the choices of one call have the same, and count as one request
    priority: int = 0  # within the tenant; lower goes first

    @classmethod
    def of(cls, request: Request, entry_key: str) -> Self:
        """Takes `a`, `a.1` and `a.2` for the ids of one call, as every release's gateway does."""
        return cls(
            request.tenant, _CHOICE_NUMBER.sub("", request.id or entry_key), request.priority
        )
