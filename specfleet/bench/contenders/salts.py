"""Keeps a request from gaining by an earlier one, in a server's prefix cache or its memory."""

import secrets

from specfleet.bench.workload import Body


class Salts:
    """One contender's salts. No other contender, and no other run, has any of them."""

    def __init__(self) -> None:
        self._by_name: dict[str, str] = {}

    def salted(self, body: Body) -> Body:
        """Gives a request a new salt, unless it names one that an earlier request has named."""
        salt = secrets.token_hex(8)
        if name := body.get("cache_salt"):
            salt = self._by_name.setdefault(name, salt)
        return body | {"cache_salt": salt}
