"""One request's tokens on a worker, and how many of them have KV."""

from itertools import takewhile

from common.tree import TokenTree
from workers.engine.kv_cache import KVCache, slot_of


class Sequence:
    """Its slots hold the committed tokens in order, then the tree's nodes in order."""

    def __init__(self, cache: KVCache) -> None:
        self.tokens: list[int] = []
        self.tree = TokenTree()
        self.num_cached = 0
        self.num_cached_nodes = 0
        self.pages: list[int] = []
        self._cache = cache

    @property
    def num_uncached(self) -> int:
        return len(self.tokens) - self.num_cached

    def commit(self, base: int, tokens: list[int]) -> None:
        """Makes the context its first `base` tokens, then `tokens`, and drops the tree.

        Nodes that spell the new tokens keep their KV, which moves up behind the prefix.
        The last token is always left without, because its row gives the root's logits.
        """
        pairs = zip(self.tokens[base:], tokens, strict=False)
        num_same = sum(takewhile(bool, (old == new for old, new in pairs)))
        if base + num_same == len(self.tokens) == self.num_cached:
            path = [n for n in self.tree.follow(tokens[num_same:]) if n < self.num_cached_nodes]
            self._cache.move(self._node_slots(path), self._node_slots(list(range(len(path)))))
            self.num_cached += len(path)
        else:
            self.num_cached = min(self.num_cached, base + num_same)
        self.tokens[base:] = tokens
        self.num_cached = min(self.num_cached, len(self.tokens) - 1)
        self.tree = TokenTree()
        self.num_cached_nodes = 0

    def reserve(self, num_nodes: int) -> bool:
        return self._cache.grow(self.pages, len(self.tokens) + num_nodes)

    def evict(self) -> None:
        """Gives up the KV. The tokens stay, so the next passes rebuild it."""
        self._cache.free(self.pages)
        self.num_cached = self.num_cached_nodes = 0

    def _node_slots(self, nodes: list[int]) -> list[int]:
        return [slot_of(self.pages, len(self.tokens) + node) for node in nodes]
