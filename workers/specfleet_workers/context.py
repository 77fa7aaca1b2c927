"""All that a worker keeps of one request between rounds."""

from dataclasses import replace

from specfleet_common.drafting.lookup import Lookup
from specfleet_common.grammar.state import GrammarState
from specfleet_common.request_setup import RequestSetup
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.masks import Masks
from specfleet_workers.sampling.device.listing import ListedTokens
from specfleet_workers.sampling.logits import Rows


class Context:
    """One request's tokens on a worker, with the KV, grammar state and lookup that follow them."""

    def __init__(self, setup: RequestSetup, sequence: Sequence, start: GrammarState | None) -> None:
        self.setup = setup
        self.sequence = sequence
        self.sampling_group = setup.sampling.group
        self.listed = ListedTokens()  # for the device's sampler
        self.tokens: list[int] = []  # as sent; a drafter's sequence may hold stand-ins, or others
        self.accepted: list[int] = []  # what its last verdict added, until a job commits that
        self.grammar: GrammarState | None = None
        self.masks = Masks(start.use) if start else None
        self._start = start
        self._lookup: Lookup | None = None

    @property
    def is_ready(self) -> bool:
        """Whether its grammar lets its job begin, or have rows."""
        return self.masks is None or self.masks.is_ready

    def wait(self, timeout_s: float) -> None:
        """Waits for its grammar's child."""
        if self.masks:
            self.masks.use.grammar.wait(timeout_s)

    def close(self) -> None:
        """Leaves its KV to the prefix cache, and stops any work on its grammar."""
        if self.accepted:  # a conversation's next turn begins with these too
            self.sequence.commit(len(self.tokens), self.accepted)
        self.sequence.close()
        if self.masks:
            self.masks.use.close()

    @property
    def lookup(self) -> Lookup | None:
        if self.setup.lookup:
            self._lookup = self._lookup or Lookup()
            self._lookup.follow(self.tokens)
        return self._lookup

    def commit(
        self, base: int, tokens: list[int], vocab_size: int, *, keep_tree: bool = False
    ) -> bool:
        """Makes the context its first `base` tokens, then `tokens`.

        Returns whether the tree below `tokens` was kept, which takes KV for all of them.
        """
        if not (is_kept := keep_tree and self.sequence.reroot(tokens)):
            # The target may have tokens that a drafter lacks. Any stand-in only costs a guess.
            self.sequence.commit(base, [token if token < vocab_size else 0 for token in tokens])
        self.follow(base, tokens)
        return is_kept

    def follow(self, base: int, tokens: list[int]) -> None:
        """Commits as `commit` does, but leaves the sequence to a caller that translates for it."""
        num_old = len(self.tokens)
        old_end = self.tokens[base:]
        if tokens[: len(old_end)] != old_end:  # no longer the text that these have followed
            self.grammar = self._lookup = None
        self.tokens[base:] = tokens
        self.accepted = []
        if self.masks:
            self.masks.begin_job()
        if not self.grammar and self._start:
            self.grammar = self._start.detached()
            num_old = self.setup.num_prompt_tokens
        if self.grammar:
            # One at a time, because a state keeps those after it alive.
            for token in self.tokens[num_old:]:
                self.grammar = self.grammar.after(token)

    def rows(self, paths: list[list[int]]) -> Rows:
        """Describes the rows at the ends of `paths` for sampling, with the grammar's masks."""
        rows = Rows(self.tokens, self.setup.num_prompt_tokens, paths)
        if self.grammar is None:
            return rows
        states = [self.grammar.after_all(path) for path in paths]
        self.grammar.fetch(states)
        return replace(rows, masks=[s.mask for s in states], closers=[s.closers for s in states])
