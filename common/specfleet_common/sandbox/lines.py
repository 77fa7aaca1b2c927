"""Waiting lines, so that no input waits for a queue of much larger ones, or of another tenant's."""

import asyncio
from typing import NamedTuple, Self
from weakref import WeakValueDictionary


class Line(NamedTuple):
    """Names the inputs that wait for each other."""

    tenant: str = ""
    size_range: int = 0  # each ends at four times its start

    @classmethod
    def of(cls, size: int, tenant: str = "") -> Self:
        return cls(tenant, max(size, 2**8).bit_length() // 2)


class Lines:
    """Lets a few of each line go at once."""

    def __init__(self, num_at_once: int) -> None:
        self._num_at_once = num_at_once
        self._turns: WeakValueDictionary[Line, asyncio.Semaphore] = WeakValueDictionary()

    def turn(self, line: Line) -> asyncio.Semaphore:
        return self._turns.setdefault(line, asyncio.Semaphore(self._num_at_once))
