"""One request's tokens on a worker, and how many of them have KV."""

from collections.abc import Iterator
from itertools import takewhile

from specfleet_common.drafting.tree import TokenTree
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.cache.pages import PAGE_SIZE, digest_of, slot_of
from specfleet_workers.engine.cache.recurrence import Recurrence, Walk


class Sequence:
    """A request's tokens and tree, and the pages that hold their KV.

    Its slots hold the committed tokens in order, then the tree's nodes in order. With recurrent
    layers, KV is of use only up to where there is a state to go on from.
    """

    def __init__(self, cache: KVCache, salt: str = "") -> None:
        self.tokens: list[int] = []
        self.tree = TokenTree()
        self.num_cached = 0
        self.num_cached_nodes = 0
        self.num_borrowed = 0  # tokens whose KV came from the prefix cache
        # A bit for each token whose logit is needed. A decoder may give -inf for the rest.
        self.wanted_tokens: int | None = None
        # While a prompt is scored: the first token whose row has yet to give its logits.
        self.first_scored: int | None = None
        self.pages: list[int] = []
        self.recurrence = None if cache.states is None else Recurrence(cache.states)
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
        if self.recurrence and not self.tokens:
            self.recurrence.mark_prompt(len(tokens))
        pairs = zip(self.tokens[base:], tokens, strict=False)
        num_same = sum(takewhile(bool, (old == new for old, new in pairs)))
        if base + num_same == len(self.tokens) == self.num_cached:
            path = self._cached_path(tokens[num_same:])
            self._keep(path, [])
            self.num_cached += len(path)
        else:
            self.num_cached = min(self.num_cached, base + num_same)
        self.tokens[base:] = tokens
        self.tree = TokenTree()
        self.num_cached_nodes = 0
        self.first_scored = None
        self._rewind(len(self.tokens) - 1)

    def score_from(self, index: int) -> None:
        """Asks for the logits of every token from this one on. KV gives none, so they must run."""
        self.first_scored = index
        self._rewind(index)

    def reroot(self, tokens: list[int]) -> bool:
        """Commits `tokens` and keeps the tree below them, if they all have KV in the tree."""
        path = self._cached_path(tokens)
        if not tokens or len(path) < len(tokens):
            return False
        self.tree, below = self.tree.under(path[-1], self.num_cached_nodes)
        self._keep(path, below)
        self.tokens += tokens
        self.num_cached, self.num_cached_nodes = len(self.tokens), len(below)
        return True

    def borrow(self) -> None:
        """Takes the next pages from the prefix cache, for as long as it has them."""
        if self.recurrence and not self.recurrence.can_hold:
            return  # or a prompt that waits for a state would be hashed anew for every pass
        digests = list(self._digests_on_offer())
        if digests and self.recurrence:
            digests = digests[: self._resume(self.recurrence, digests)]
        if digests:
            pages = self._cache.pages
            borrowed = [pages.borrow(digest) for digest in digests]
            pages.free(self.pages, keep=self._num_shared_pages)
            self.pages += borrowed
            self._digests += digests
            num_cached = len(self.pages) * PAGE_SIZE
            if self.first_scored is None:
                num_cached += self._take_open_page()
            self.num_borrowed += num_cached - self.num_cached
            self.num_cached = num_cached

    def reserve(self, num_nodes: int) -> bool:
        if self.recurrence and not self.recurrence.hold():
            return False
        return self._cache.pages.grow(self.pages, len(self.tokens) + num_nodes)

    def advance(self, num_tokens: int, num_nodes: int, walk: Walk | None = None) -> None:
        """Records that a pass has given these their KV, and publishes the pages that filled."""
        self.num_cached += num_tokens
        self.num_cached_nodes += num_nodes
        while (page := self._num_shared_pages) < self.num_cached // PAGE_SIZE:
            self._digests.append(self._digest_of(page, self._digests[-1]))
            self._cache.pages.publish(self.pages[page], self._digests[-1])
        if walk and (recurrence := self.recurrence):
            for snapshot in recurrence.advance(walk):
                digest = self._digests[snapshot.length // PAGE_SIZE]
                is_marked = recurrence.is_marked(snapshot.length)
                recurrence.states.publish(digest, snapshot, keep=is_marked)

    def evict(self, num_kept: int = 0) -> None:
        """Gives up the KV after so many pages, and in any case the last token's and the tree's.

        The tokens stay, so the next passes rebuild it.
        """
        recurrence = self.recurrence
        count = min(num_kept, max(0, len(self.tokens) - 1) // PAGE_SIZE)
        if not recurrence:
            self._keep_pages(count)
            return
        last = self._digests[-1]
        snapshot = recurrence.snapshot(length := self._num_shared_pages * PAGE_SIZE)
        self._keep_pages(count)
        if length:  # the end of an answer, where the next turn goes on
            recurrence.states.publish(last, snapshot, keep=True)

    def close(self) -> None:
        """Leaves all its KV to the prefix cache, that of a last page which is still open too."""
        self.advance(0, 0)
        page = self._num_shared_pages
        if page and self.num_cached % PAGE_SIZE:
            last, digest = self._digests[-1], self._open_digest(self.num_cached)
            self._cache.pages.publish(self.pages[page], digest)
            if recurrence := self.recurrence:
                inputs = recurrence.inputs_from(page * PAGE_SIZE)
                self.evict()  # which keeps the snapshot that these follow
                recurrence.states.keep_ending(last, digest, inputs)
        self.evict()

    @property
    def _num_shared_pages(self) -> int:
        return len(self._digests) - 1

    def _digest_of(self, page: int, before: bytes) -> bytes:
        return digest_of(before, self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE])

    def _open_digest(self, end: int) -> bytes:
        """Names the page after the shared ones, filled up to the token `end`."""
        return digest_of(self._digests[-1], self.tokens[self._num_shared_pages * PAGE_SIZE : end])

    def _take_open_page(self) -> int:
        """Takes over the page in which an earlier text ended, if this one goes on from there.

        Gives the number of tokens that it holds. It cannot be shared, since the rest is written on.
        """
        start = self._num_shared_pages * PAGE_SIZE
        for end in reversed(range(start + 1, min(start + PAGE_SIZE, len(self.tokens)))):
            if (digest := self._open_digest(end)) not in self._cache.pages:
                continue
            if recurrence := self.recurrence:
                if not (inputs := recurrence.states.take_ending(self._digests[-1], digest)):
                    continue
                recurrence.extend(inputs)
            self.pages.append(self._cache.pages.withdraw(digest))
            return end - start
        return 0

    def _digests_on_offer(self) -> Iterator[bytes]:
        """Names the next pages that the prefix cache has, and that are worth taking."""
        digest = self._digests[-1]
        most = len(self.tokens) - 1 if self.first_scored is None else self.first_scored
        for page in range(self._num_shared_pages, most // PAGE_SIZE):
            num_gained = (page + 1) * PAGE_SIZE - self.num_cached
            if self.first_scored is None and num_gained < PAGE_SIZE // 2:
                return
            if (digest := self._digest_of(page, digest)) not in self._cache.pages:
                return
            yield digest

    def _resume(self, recurrence: Recurrence, digests: list[bytes]) -> int:
        """Goes on from the last of these pages that has a snapshot. Gives how many that takes."""
        states = recurrence.states
        count = len(digests)
        while count and not states.find(digests[count - 1]):
            count -= 1
        if len(digests) - count > 1:  # texts branch here, and the next should find a snapshot
            recurrence.mark((self._num_shared_pages + len(digests)) * PAGE_SIZE)
        if not (count and (snapshot := states.find(digests[count - 1]))):
            return 0
        states.touch(digests[count - 1])
        recurrence.hold()
        recurrence.resume(snapshot)
        return count

    def _rewind(self, num_tokens: int) -> None:
        """Keeps the KV of at most so many tokens. A published page cannot be written again."""
        self.num_cached = min(self.num_cached, num_tokens)
        if self.num_cached < self._num_shared_pages * PAGE_SIZE:
            self._keep_pages(self.num_cached // PAGE_SIZE)
        elif self.recurrence:
            self.recurrence.rewind(self.num_cached)

    def _keep_pages(self, count: int) -> None:
        if self.recurrence and count * PAGE_SIZE < self.recurrence.length:
            count = 0  # a state cannot go back; `borrow` will look for an earlier one
        self._cache.pages.free(self.pages, keep=count)
        del self._digests[count + 1 :]
        self.num_cached = min(self.num_cached, count * PAGE_SIZE)
        self.num_cached_nodes = 0
        if self.recurrence and count:
            self.recurrence.rewind(self.num_cached)
        elif self.recurrence:
            self.recurrence.release()

    def _cached_path(self, tokens: list[int]) -> list[int]:
        return [node for node in self.tree.follow(tokens) if node < self.num_cached_nodes]

    def _keep(self, path: list[int], below: list[int]) -> None:
        """Moves the KV of the accepted nodes up behind the tokens, and that of `below` after it."""
        if self.recurrence:
            self.recurrence.keep(path, below)
        nodes = path + below
        sources = [slot_of(self.pages, len(self.tokens) + node) for node in nodes]
        destinations = [slot_of(self.pages, len(self.tokens) + n) for n in range(len(nodes))]
        self._cache.move(sources, destinations)
