"""All that a worker keeps of one request between rounds."""

from concurrent.futures import Future
from dataclasses import replace

from specfleet_common.drafting.lookup import Lookup
from specfleet_common.grammar.state import GrammarState
from specfleet_common.request_setup import RequestSetup
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.sampling.logits import Rows


class Context:
    """One request's tokens on a worker, with the KV, grammar state and lookup that follow them."""

    def __init__(
        self, setup: RequestSetup, sequence: Sequence, start: Future[GrammarState] | None
    ) -> None:
        self.setup = setup
        self.sequence = sequence
        self.sampling_group = setup.sampling.group
        self.start = start  # its grammar's first state, compiled in another thread
        self.tokens: list[int] = []  # as sent; a drafter's sequence may hold stand-ins
        self.grammar: GrammarState | None = None
        self._lookup: Lookup | None = None

    @property
    def is_ready(self) -> bool:
        return self.start is None or self.start.done()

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
        num_old = len(self.tokens)
        old_end = self.tokens[base:]
        if tokens[: len(old_end)] != old_end:  # no longer the text that these have followed
            self.grammar = self._lookup = None
        self.tokens[base:] = tokens
        if not (is_kept := keep_tree and self.sequence.reroot(tokens)):
            # The target may have tokens that a drafter lacks. Any stand-in only costs a guess.
            self.sequence.commit(base, [token if token < vocab_size else 0 for token in tokens])
        if not self.grammar and self.start:
            self.grammar = self.start.result().detached()
            num_old = self.setup.num_prompt_tokens
        if self.grammar:
            # One at a time, because a state keeps those after it alive.
            for token in self.tokens[num_old:]:
                self.grammar = self.grammar.after(token)
        return is_kept

    def rows(self, paths: list[list[int]]) -> Rows:
        """Describes the rows at the ends of `paths` for sampling, with the grammar's masks."""
        rows = Rows(self.tokens, self.setup.num_prompt_tokens, paths)
        if self.grammar is None:
            return rows
        states = [self.grammar.after_all(path) for path in paths]
        return replace(rows, masks=[s.mask for s in states], closers=[s.closers for s in states])
