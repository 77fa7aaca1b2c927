"""Keeps a request's sequence, in the drafter's tokens, in step with its context."""

from specfleet_common.drafting.likely import LikelyTokens
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.translation.forecast import Row
from specfleet_workers.translation.translator import Translator
from specfleet_workers.translation.vocabulary import Tokens

# A tree that is kept while no word ends is dropped at this size.
_MAX_KEPT_NODES = 64
_RECENT_TOKENS = 1024


class TranslatedText:
    """A context as the drafter reads it.

    The sequence holds whole words, so it only grows, and its KV and shared pages stay valid. The
    last word may yet be split otherwise, and runs as nodes of the tree.
    """

    def __init__(
        self, translator: Translator, sequence: Sequence, context: list[int], likely: LikelyTokens
    ) -> None:
        self.likely = likely
        # For a token that has begun a longer one, to the drafter: the starts of the longest.
        self.merging: dict[int, list[Tokens]] = {}
        self._translator = translator
        self._sequence = sequence
        self._note_merges(context[-_RECENT_TOKENS:])
        tokens, self.word = translator.translate(context)
        start = list(translator.markup.start)
        if tokens[: len(start)] != start:
            tokens = start + tokens
        if not tokens:  # and a tree needs a root
            tokens = list(translator.spell(self.word)) or [0]
            self.word = ()
        sequence.commit(0, tokens)
        self._num_prompt_tokens = len(tokens)
        likely.follow(tokens, len(tokens))

    def extend(self, new_tokens: list[int], rows: dict[Tokens, Row]) -> dict[Tokens, Row]:
        """Takes more of the target's tokens. Gives the rows that still have KV, spelled anew."""
        sequence = self._sequence
        self._note_merges(new_tokens)
        tokens, self.word = self._translator.translate((*self.word, *new_tokens))
        start = tuple(tokens)
        if tokens:
            is_kept = start in rows and sequence.reroot(tokens)
        else:
            is_whole = not sequence.num_uncached and sequence.num_cached_nodes == len(sequence.tree)
            is_kept = is_whole and len(sequence.tree) <= _MAX_KEPT_NODES
        if not is_kept:
            sequence.commit(len(sequence.tokens), tokens)
        self.likely.follow(sequence.tokens, self._num_prompt_tokens)
        kept = (spelling for spelling in rows if is_kept and spelling[: len(start)] == start)
        return {spelling[len(start) :]: rows[spelling] for spelling in kept}

    def _note_merges(self, tokens: list[int]) -> None:
        for token in dict.fromkeys(tokens):
            starts = self._translator.starts_of(token)
            if starts and len(starts) >= len(self.merging.get(starts[0][0], ())):
                self.merging[starts[0][0]] = starts
