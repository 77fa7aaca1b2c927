"""What the benchmark asks of whatever it times."""

from typing import Protocol

from specfleet.bench.record import Sample
from specfleet.bench.workload import Body


class AnswerError(Exception):
    """The failure of one request, which leaves the run going."""


class Contender(Protocol):
    """Anything that answers a request, and times its answer."""

    async def answer(self, body: Body) -> Sample: ...
