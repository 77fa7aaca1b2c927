"""What the benchmark asks of whatever it times."""

from typing import Protocol

from specfleet.bench.record import Sample
from specfleet.bench.workload import Body


class AnswerError(Exception):
    """Fails one request, and leaves the run going."""


class Contender(Protocol):
    async def answer(self, body: Body) -> Sample: ...
