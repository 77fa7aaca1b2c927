"""Bounds the memory of log-probabilities, which a request holds until its `done` repeats them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from specfleet_common.errors import RequestError

MAX_BYTES = 768 * 2**20
# About 500 tokens with 20 alternatives each. So much is never worth ending a request for.
FEW_BYTES = 2**20


class HeldScores:
    """The log-probabilities in one orchestrator. A tenant gets half of what the others leave."""

    def __init__(self) -> None:
        self._by_tenant: Counter[str] = Counter()
        self._total = 0

    @contextmanager
    def account(self, tenant: str) -> Iterator[Callable[[int], None]]:
        """Gives a request the means to say how many bytes it holds. That raises past the limit."""
        num_held = 0

        def set_to(num_bytes: int) -> None:
            nonlocal num_held
            self._by_tenant[tenant] += num_bytes - num_held
            self._total += num_bytes - num_held
            num_held = num_bytes
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]
            if num_bytes > FEW_BYTES and self._by_tenant[tenant] > MAX_BYTES - self._total:
                held = f"its tenant's running requests hold {self._by_tenant[tenant]:,} bytes"
                advice = "ask for fewer choices, tokens, top_logprobs or prompt_logprobs at once"
                raise RequestError("overloaded", f"{held} of log-probabilities; {advice}")

        try:
            yield set_to
        finally:
            set_to(0)
