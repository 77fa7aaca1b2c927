"""The name of every Redis key."""

from dataclasses import dataclass

GROUP = "orchestrators"


@dataclass(frozen=True)
class Keys:
    namespace: str

    @property
    def requests(self) -> str:
        return f"{self.namespace}:requests"

    @property
    def batch(self) -> str:
        return f"{self.namespace}:requests:batch"

    @property
    def cancel(self) -> str:
        return f"{self.namespace}:cancel"

    @property
    def fleet(self) -> str:
        return f"{self.namespace}:fleet"

    @property
    def members(self) -> str:
        return f"{self.namespace}:members"

    @property
    def claims(self) -> str:
        return f"{self.namespace}:claims"

    def member(self, name: str) -> str:
        return f"{self.namespace}:member:{name}"

    def inbox(self, name: str) -> str:
        return f"{self.namespace}:inbox:{name}"

    def replies(self, name: str) -> str:
        return f"{self.namespace}:replies:{name}"

    def deaths(self, entry_key: str) -> str:
        """The same for every run of an entry, which is named after a slash."""
        return f"{self.namespace}:deaths:{entry_key.partition('/')[0]}"

    def results(self, request_id: str) -> str:
        return f"{self.namespace}:results:{request_id}"
