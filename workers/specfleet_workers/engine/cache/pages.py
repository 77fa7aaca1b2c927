"""Lends out the pages of a KV cache, and finds them again by the text that led to them."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from itertools import groupby

PAGE_SIZE = 16
# Free pages left behind a neighbour, so that both can grow and stay in one run.
_GAP = 16
# So that a new sequence finds a run, prefixes give up at most this part of the unused pages.
_RUN_SHARE = 0.5
_FREE = b"\0"


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def slot_of(pages: list[int], index: int) -> int:
    return pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE


def runs_of(pages: list[int], num_tokens: int) -> list[slice]:
    """Gives the slots of a sequence's first `num_tokens`, as few unbroken runs."""
    runs = []
    for _, group in groupby(enumerate(pages[: pages_for(num_tokens)]), lambda p: p[1] - p[0]):
        run = list(group)
        start = run[0][1] * PAGE_SIZE
        length = min(len(run) * PAGE_SIZE, num_tokens - run[0][0] * PAGE_SIZE)
        runs.append(slice(start, start + length))
    return runs


def digest_of(before: bytes, tokens: list[int]) -> bytes:
    """Names a page by its tokens and all before them. A collision would change an answer."""
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=32).digest()


class Pages:
    """The allocator of a cache's pages, and its prefix cache.

    A page is free, in use by one or more sequences, or idle: unused, but kept for its prefix. With
    `needs_runs`, a sequence's pages lie side by side where they can. Without it the lowest free
    page is next, which touches the least memory.
    """

    def __init__(self, num_pages: int, idle_share: float, *, needs_runs: bool = True) -> None:
        self.needs_runs = needs_runs
        self._taken = bytearray(num_pages)
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # longest idle first
        self.max_idle = int(idle_share * num_pages)
        # Past this many pages, used and idle, an idle one is dropped for each that is taken.
        self.max_taken = num_pages
        self.peak_taken = 0
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._taken)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_digest

    @property
    def num_free(self) -> int:
        """The pages that `grow` can take: the free and the idle ones."""
        return len(self._taken) - len(self._users)

    def grow(self, pages: list[int], num_tokens: int) -> bool:
        """Extends `pages` to hold `num_tokens`, or changes nothing and returns False."""
        wanted = pages_for(num_tokens)
        if (num_new := wanted - len(pages)) > self.num_free:
            return False
        self._keep_idle(max(0, min(self.max_taken, len(self)) - len(self._users) - num_new))
        if self.needs_runs and not pages:
            self._clear_run(_GAP + wanted + _GAP)
        while len(pages) < wanted:
            page = pages[-1] + 1 if pages else len(self._taken)
            if not self.needs_runs:
                page = self._taken.find(_FREE)
            elif self._taken[page : page + 1] != _FREE:
                page = self._start_of_run(wanted - len(pages))
            self._taken[page] = self._users[page] = 1
            pages.append(page)
        self.peak_taken = max(self.peak_taken, len(self._users) + len(self._idle))
        return True

    def free(self, pages: list[int], keep: int = 0) -> None:
        """Gives back the pages after `keep`, last first, so a prefix is lost from its end."""
        while len(pages) > keep:
            self._users[page := pages.pop()] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            if page in self._digests:
                self._idle[page] = None
            else:
                self._taken[page] = 0
        self._keep_idle(self.max_idle)

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a page to others. Nobody may write to it while it is on offer."""
        if self.max_idle and digest not in self._by_digest:
            self._by_digest[digest], self._digests[page] = page, digest

    def borrow(self, digest: bytes) -> int:
        page = self._by_digest[digest]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def withdraw(self, digest: bytes) -> int:
        """Takes an idle page off offer, and gives it to one sequence to write on."""
        page = self.borrow(digest)
        del self._by_digest[digest], self._digests[page]
        return page

    def _keep_idle(self, count: int) -> None:
        while len(self._idle) > count:
            page, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digests.pop(page)]
            self._taken[page] = 0

    def _clear_run(self, num_pages: int) -> None:
        """Drops old prefixes until so many free pages lie side by side, if that is within reach."""
        num_kept = int((1 - _RUN_SHARE) * self.num_free)
        if num_pages <= self.num_free - num_kept:
            while len(self._idle) > num_kept and _FREE * num_pages not in self._taken:
                self._keep_idle(max(num_kept, len(self._idle) - num_pages))

    def _start_of_run(self, num_pages: int) -> int:
        roomy = self._taken.find(_FREE * (_GAP + num_pages + _GAP))
        if roomy >= 0:
            return roomy + _GAP if roomy else 0
        starts = (self._taken.find(_FREE * size) for size in (num_pages + _GAP, num_pages, 1))
        return next(start for start in starts if start >= 0)
