"""One request's tokens on a worker, and how many of them have KV."""

from itertools import takewhile

from specfleet_common.drafting.tree import TokenTree
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.cache.pages import PAGE_SIZE, digest_of, slot_of


class Sequence:
    """A request's tokens and tree, and the pages that hold their KV.

    Its slots hold the committed tokens in order, then the tree's nodes in order.
    """

    def __init__(self, cache: KVCache, salt: str = "") -> None:
        self.tokens: list[int] = []
        self.tree = TokenTree()
        self.num_cached = 0
        self.num_cached_nodes = 0
        self.num_borrowed = 0  # tokens whose KV came from the prefix cache
        self.pages: list[int] = []
        self._cache = cache
        self._digests = [digest_of(salt.encode(errors="surrogatepass"), [])]  # then one a full page

    @property
    def num_uncached(self) -> int:
        return len(self.tokens) - self.num_cached

    def commit(self, base: int, tokens: list[int]) -> None:
        """Makes the context its first `base` tokens, then `tokens`, and drops the tree.

        Nodes that match the new tokens keep their KV, which moves up behind the prefix.
        The last token is always left without, because its row gives the root's logits.
        """
        pairs = zip(self.tokens[base:], tokens, strict=False)
        num_same = sum(takewhile(bool, (old == new for old, new in pairs)))
        if base + num_same == len(self.tokens) == self.num_cached:
            path = self._cached_path(tokens[num_same:])
            self._keep(path)
            self.num_cached += len(path)
        else:
            self.num_cached = min(self.num_cached, base + num_same)
        self.tokens[base:] = tokens
        self.num_cached = min(self.num_cached, len(self.tokens) - 1)
        self.tree = TokenTree()
        self.num_cached_nodes = 0
        if self.num_cached < self._num_shared_pages * PAGE_SIZE:
            self._keep_pages(self.num_cached // PAGE_SIZE)

    def reroot(self, tokens: list[int]) -> bool:
        """Commits `tokens` and keeps the tree below them, if they all have KV in the tree."""
        path = self._cached_path(tokens)
        if not tokens or len(path) < len(tokens):
            return False
        self.tree, below = self.tree.under(path[-1], self.num_cached_nodes)
        self._keep(path + below)
        self.tokens += tokens
        self.num_cached, self.num_cached_nodes = len(self.tokens), len(below)
        return True

    def borrow(self) -> None:
        """Takes the next pages from the prefix cache, for as long as it has them."""
        pages = self._cache.pages
        while (end := (self._num_shared_pages + 1) * PAGE_SIZE) < len(self.tokens):
            if (
                end - self.num_cached < PAGE_SIZE // 2  # as good as done
                or (page := pages.borrow(digest := self._next_digest())) is None
            ):
                return
            pages.free(self.pages, keep=self._num_shared_pages)
            self.pages.append(page)
            self._digests.append(digest)
            self.num_borrowed += end - self.num_cached
            self.num_cached = end

    def reserve(self, num_nodes: int) -> bool:
        return self._cache.pages.grow(self.pages, len(self.tokens) + num_nodes)

    def advance(self, num_tokens: int, num_nodes: int) -> None:
        """Records that a pass has given these their KV, and publishes the pages that filled."""
        self.num_cached += num_tokens
        self.num_cached_nodes += num_nodes
        while (self._num_shared_pages + 1) * PAGE_SIZE <= self.num_cached:
            self._cache.pages.publish(self.pages[self._num_shared_pages], self._next_digest())
            self._digests.append(self._next_digest())

    def evict(self) -> None:
        """Gives up the KV. The tokens stay, so the next passes rebuild it."""
        self._keep_pages(0)

    @property
    def _num_shared_pages(self) -> int:
        return len(self._digests) - 1

    def _next_digest(self) -> bytes:
        start = self._num_shared_pages * PAGE_SIZE
        return digest_of(self._digests[-1], self.tokens[start : start + PAGE_SIZE])

    def _keep_pages(self, count: int) -> None:
        self._cache.pages.free(self.pages, keep=count)
        del self._digests[count + 1 :]
        self.num_cached, self.num_cached_nodes = count * PAGE_SIZE, 0

    def _cached_path(self, tokens: list[int]) -> list[int]:
        return [node for node in self.tree.follow(tokens) if node < self.num_cached_nodes]

    def _keep(self, nodes: list[int]) -> None:
        """Moves the KV of `nodes` up behind the committed tokens."""
        sources = [slot_of(self.pages, len(self.tokens) + node) for node in nodes]
        destinations = [slot_of(self.pages, len(self.tokens) + n) for n in range(len(nodes))]
        self._cache.move(sources, destinations)
