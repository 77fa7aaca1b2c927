"""Members that are no more than a record and a lifeline, and users that can be cut off."""

import uuid
from contextlib import contextmanager

import redis

from specfleet_common.model.card import ModelIdentity
from specfleet_common.protocol.member import Member


def member(name, role="target"):
    return Member(name=name, role=role, model=ModelIdentity(name="m", token_map="t", config="c"))


class User:
    """A user of Redis under the rule that the docs give, for keys that begin with `test-`."""

    def __init__(self, url):
        self._admin = redis.Redis.from_url(url, protocol=2)
        self._name = uuid.uuid4().hex
        self._set("on", ">secret", "~test-*", "+@all", "-@dangerous")
        self.url = url.replace("://", f"://{self._name}:secret@")

    def cut(self):
        self._admin.client_kill_filter(user=self._name)

    @contextmanager
    def cut_off(self):
        self._set("off")
        self.cut()
        try:
            yield
        finally:
            self._set("on")

    def _set(self, *rules):
        self._admin.execute_command("ACL", "SETUSER", self._name, *rules)
