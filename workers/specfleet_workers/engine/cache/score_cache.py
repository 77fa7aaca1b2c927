"""Keeps the scores of prompts, since KV in the prefix cache has no logits to give them again."""

from collections import OrderedDict

import msgpack

from specfleet_common.sampling import PromptScore
from specfleet_workers.engine.cache.pages import PAGE_SIZE, digest_of

# With 20 alternatives a token, this many take about 25 MB.
_MAX_PAGES = 8192


def name_pages(tokens: list[int], salt: str, num_top: int) -> list[bytes]:
    """Names the scores that each full page's rows give. The last is of the next page's token."""
    names = [digest_of(salt.encode(errors="surrogatepass"), [num_top])]
    for end in range(PAGE_SIZE, len(tokens), PAGE_SIZE):
        names.append(digest_of(names[-1], tokens[end - PAGE_SIZE : end + 1]))
    return names[1:]


class ScoreCache:
    """The scores of the pages that were last used, for as many as the prefix cache may keep."""

    def __init__(self, num_pages: int) -> None:
        self._capacity = min(num_pages, _MAX_PAGES)
        self._packed: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first

    def add(self, name: bytes, scores: list[PromptScore]) -> None:
        rows = [(score.chosen, score.top, score.rank) for score in scores]
        self._packed[name] = msgpack.packb(rows, use_single_float=True)  # as they were computed
        if len(self._packed) > self._capacity:
            self._packed.popitem(last=False)

    def get(self, name: bytes) -> list[PromptScore] | None:
        if (packed := self._packed.get(name)) is None:
            return None
        self._packed.move_to_end(name)
        return [PromptScore(*row) for row in msgpack.unpackb(packed)]
