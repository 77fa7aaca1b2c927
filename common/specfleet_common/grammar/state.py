"""Where a grammar stands after some tokens, and which tokens it allows next."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from llguidance import LLMatcher

from specfleet_common.grammar.openers import Openers
from specfleet_common.model.reasoning import Reasoning


@dataclass(frozen=True)
class GrammarSpec:
    """All that a process needs to follow a request's grammar. Masks never cross Redis."""

    source: str
    vocab_size: int
    eos_tokens: tuple[int, ...]
    ignore_eos: bool = False
    is_fixed_json: bool = False
    reasoning: Reasoning | None = None


class GrammarState:
    """A grammar's position after some tokens.

    It never changes: a step gives a new state, on a copy of the matcher. llguidance can roll back
    instead, but that sometimes leaves a wrong mask.
    """

    def __init__(
        self,
        spec: GrammarSpec,
        matcher: LLMatcher,
        reasoning: Reasoning | None = None,
        openers: Openers | None = None,
        last_token: int = -1,
    ) -> None:
        self.spec = spec
        self._matcher = matcher
        self._reasoning = reasoning
        self._openers = openers
        self._last_token = last_token
        self._closers = 0
        self._mask: int | None = None
        self._next: dict[int, GrammarState] = {}  # so that committing a path reuses its walk

    def detached(self) -> "GrammarState":
        """Returns an equal state, so that this one does not keep alive those that follow it."""
        matcher = self._matcher.deep_copy()
        return GrammarState(self.spec, matcher, self._reasoning, self._openers, self._last_token)

    @property
    def mask(self) -> int:
        """The allowed tokens, with bit t for token t. It is 0 if the matcher has failed."""
        if self._mask is None:
            self._mask = self._compute_mask()
        return self._mask

    @property
    def closers(self) -> int:
        """Allowed tokens that must gain nothing from the mask. See `openers.py`."""
        return self._closers if self.mask else 0

    @property
    def error(self) -> str | None:
        if self.mask:
            return None
        return next(iter(self._matcher.get_error().splitlines()), "it allows no token")[:200]

    @property
    def forced(self) -> int | None:
        """The only token allowed. Masked decoding could give no other, so it needs no pass.

        Within forced text, llguidance's mask allows only the tokenizer's own split of it.
        """
        return self.mask.bit_length() - 1 if self.mask.bit_count() == 1 else None

    def allows(self, token: int) -> bool:
        """Whether the mask has the token. `validate_tokens` would also pass other spellings."""
        return bool(self.mask >> token & 1)

    def forced_bytes(self) -> bytes:
        return b"" if self._reasoning else self._matcher.deep_copy().compute_ff_bytes()

    def after(self, token: int) -> "GrammarState":
        if token not in self._next:
            reasoning = self._reasoning
            matcher = self._matcher
            if not (reasoning and reasoning.holds(token)):
                matcher = matcher.deep_copy()
                matcher.consume_token(token)
            reasoning = reasoning.after(token) if reasoning else None
            self._next[token] = GrammarState(self.spec, matcher, reasoning, self._openers, token)
        return self._next[token]

    def after_all(self, tokens: Iterable[int]) -> "GrammarState":
        return reduce(GrammarState.after, tokens, self)

    def _compute_mask(self) -> int:
        spec = self.spec
        reasoning = self._reasoning
        everything = (1 << spec.vocab_size) - 1
        eos = sum(1 << token for token in set(spec.eos_tokens))
        if reasoning and reasoning.is_open:
            return everything & ~eos  # ending here would skip the grammar
        mask = int.from_bytes(self._matcher.compute_bitmask(), "little") & everything
        if self._matcher.is_error():
            return 0  # llguidance makes it look finished, with an EOS-only mask
        if self._openers:
            mask, self._closers = self._openers.after(self._last_token, mask)
        if reasoning:
            mask |= 1 << reasoning.start
        return mask & ~eos if spec.ignore_eos and mask & ~eos else mask
