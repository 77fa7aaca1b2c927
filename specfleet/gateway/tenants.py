"""Checks a caller's API key, and says which tenant its requests belong to."""

import hashlib
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from specfleet.gateway.endpoints.errors import HttpError
from specfleet_common.errors import invalid
from specfleet_common.protocol.events import Json
from specfleet_common.protocol.request import UNCHECKED_TENANT
from specfleet_common.settings import Settings

_KEY_PREFIX = "key-"


@dataclass(frozen=True)
class Caller:
    """Who made a call."""

    tenant: str = ""
    is_proven: bool = False  # by one of our keys; if not, the tenant is only its word
    is_apart: bool = False  # from other tenants, in the prefix cache

    @property
    def owner(self) -> str:
        """The name that its stored responses have, and that a reader of them needs."""
        return self.tenant if self.is_proven else ""

    def assign(self, requests: list[Json]) -> None:
        """Puts the tenant in a call's requests. Without keys, a body may name it."""
        named = None if self.is_proven else requests[0].get("tenant")
        if named and named.startswith(_KEY_PREFIX):
            raise invalid("tenant", f"names that start with {_KEY_PREFIX!r} are those of API keys")
        for request in requests:
            if tenant := named or self.tenant:
                request["tenant"] = tenant
            if self.is_apart:
                salt = f"{self.tenant}\n{request.get('cache_salt', '')}"
                request["cache_salt"] = hashlib.sha256(salt.encode()).hexdigest()


class Tenants:
    """The gateway's API keys. Each line of `api_key` is one, whose tenant is named after it."""

    def __init__(self, settings: Settings) -> None:
        named = settings.gateway.tenants_by_key()
        self._tenants = {os.fsencode(key): name for key, name in named.items()}
        if settings.api_key:
            for key in map(bytes.strip, os.fsencode(settings.api_key).strip().split(b"\n")):
                self._tenants.setdefault(key, _name_after(key))
        self._are_apart = bool(named) or len(self._tenants) > 1

    @property
    def is_guarded(self) -> bool:
        return bool(self._tenants)

    def authorize(self, headers: Mapping[str, str]) -> Caller:
        """Finds the caller by its bearer token or `x-api-key`. Raises 401 if neither is ours."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        texts = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        given = [key for text in texts if (key := text.strip().encode("latin-1"))]
        if not self.is_guarded:
            return Caller(_name_after(given[0], UNCHECKED_TENANT) if given else "")
        for key in given:
            names = [n for ours, n in self._tenants.items() if secrets.compare_digest(key, ours)]
            if names:
                return Caller(names[0], is_proven=True, is_apart=self._are_apart)
        problem = "the API key is wrong" if given else "send the API key as a bearer token"
        raise HttpError(401, "invalid_api_key", problem + " or in x-api-key" * (not given))


def _name_after(key: bytes, prefix: str = _KEY_PREFIX) -> str:
    return prefix + hashlib.sha256(b"specfleet tenant " + key).hexdigest()[:16]
