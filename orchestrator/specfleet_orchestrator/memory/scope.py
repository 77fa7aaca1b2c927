"""The answers that one tenant and salt share, and the work that keeps their index true."""

import asyncio
from array import array
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from specfleet_orchestrator.memory.index import LONGEST, NgramIndex
from specfleet_orchestrator.memory.recall import Recall

SLICE_TOKENS = 64  # about a millisecond's work
# An answer counts as this many tokens more, for its record and its scope's.
OVERHEAD_TOKENS = 32
# After a check, a scope rests this long for each answer, so that checks take little of the time.
_REST_S = 20e-6


@dataclass(eq=False, slots=True)
class Answer:
    """One answer in memory, which is kept for as long as its result is."""

    scope: "Scope"
    result_key: str
    expires_at_ms: int  # by Redis's clock. It tells the result from a later one under its id
    text: "array[int]"  # the end of the prompt, which is matched but never guessed, then the answer
    start: int  # of the answer in `text`
    end: int  # of the part of it that is in the index

    @property
    def size(self) -> int:
        return len(self.text) + OVERHEAD_TOKENS


class Scope:
    """An index, and its changes to come. `work` makes them, a slice at a time."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.index = NgramIndex()
        self.answers: set[Answer] = set()
        self._adding: deque[Answer] = deque()
        self._removing: deque[Answer] = deque()
        self._waiting: WeakSet[Recall] = WeakSet()

    @property
    def has_work(self) -> bool:
        return bool(self._adding or self._removing or self._waiting)

    def add(
        self, result_key: str, expires_at_ms: int, tokens: Sequence[int], start: int, end: int
    ) -> Answer:
        """Takes in the answer `tokens[start:end]`."""
        lead = min(start, LONGEST)
        text = array("I", tokens[start - lead : end])
        answer = Answer(self, result_key, expires_at_ms, text, start=lead, end=lead)
        self.answers.add(answer)
        self._adding.append(answer)
        return answer

    def remove(self, answer: Answer) -> None:
        self.answers.remove(answer)
        self._removing.append(answer)

    def recall(self) -> Recall:
        """Gives a hinter, which opens once nothing that was deleted before now is in the index."""
        recall = Recall(self.index, self)
        if self.answers or self._removing:
            self._waiting.add(recall)
        else:
            recall.is_open = True
        return recall

    async def work(
        self, check: Callable[[Collection[Answer]], Awaitable[None]], turn: asyncio.Lock
    ) -> None:
        """Runs until nothing is left to do. `check` removes the answers whose results are gone."""
        while self.has_work:
            waiting = list(self._waiting)
            self._waiting.clear()
            if waiting:
                await check(self.answers)
            # Those that come meanwhile are for the next time round, or this could never end.
            for _ in range(len(self._removing)):
                await self._unindex(self._removing[0], turn)
                self._removing.popleft()
            for _ in range(len(self._adding)):
                await self._index(self._adding.popleft(), turn)
            for recall in waiting:
                recall.is_open = True
            if waiting:
                await asyncio.sleep(_REST_S * len(self.answers))

    async def _index(self, answer: Answer, turn: asyncio.Lock) -> None:
        while answer.end < len(answer.text) and answer in self.answers:
            async with turn:
                end = min(answer.end + SLICE_TOKENS, len(answer.text))
                self.index.add(answer.text, answer.end, end)
                answer.end = end
                await asyncio.sleep(0)

    async def _unindex(self, answer: Answer, turn: asyncio.Lock) -> None:
        while answer.end > answer.start:
            async with turn:
                start = max(answer.end - SLICE_TOKENS, answer.start)
                self.index.remove(answer.text, start, answer.end)
                answer.end = start
                await asyncio.sleep(0)
