"""Where a grammar stands after some tokens, and which tokens it allows next."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

from specfleet_common.errors import RequestError
from specfleet_common.grammar.matchers import START, Mask, Matchers, Walk
from specfleet_common.grammar.remote import Call, Held, RemoteGrammar, Session
from specfleet_common.model.reasoning import Reasoning
from specfleet_common.sandbox.owner import ChildEndedError

# The CPU time of a request's masks that an impatient caller waits for, in many short calls.
PATIENCE_S = 0.05


@dataclass(frozen=True)
class GrammarSpec:
    """All that a process needs to follow a request's grammar. Masks never cross Redis."""

    source: str
    vocab_size: int
    eos_tokens: tuple[int, ...]
    ignore_eos: bool = False
    is_fixed_json: bool = False
    reasoning: Reasoning | None = None


class NotYetError(Exception):
    """The child has not answered in the time that the caller would wait. It goes on working."""


class GrammarUse:
    """One request's use of a grammar's child, which all its states share."""

    def __init__(self, spec: GrammarSpec, grammar: RemoteGrammar) -> None:
        self.spec = spec
        self.grammar = grammar
        self.all_tokens = (1 << spec.vocab_size) - 1
        self.eos = sum(1 << token for token in set(spec.eos_tokens))
        self.spent_s = 0.0  # the child's CPU time for its masks
        # Once a call has ended a child, each asks for one mask, so the next ending names its cause.
        self.has_ended_a_child = False
        self._wait_s = self._max_spent_s = math.inf
        grammar.users.add(self)

    @contextmanager
    def impatient(self, wait_s: float, since_s: float | None = None) -> Iterator[None]:
        """Within this, a call that is slow or older than `wait_s` raises `NotYetError`.

        So does any call once `spent_s` is `PATIENCE_S` past `since_s`, or past its present value.
        """
        self._wait_s = wait_s
        self._max_spent_s = (self.spent_s if since_s is None else since_s) + PATIENCE_S
        try:
            yield
        finally:
            self._wait_s = self._max_spent_s = math.inf

    def close(self) -> None:
        """Stops any work that is being done for the request."""
        self.grammar.leave(self)

    def run(self, is_done: Callable[[], object], ask: Callable[[Session], Call]) -> None:
        """Makes calls until `is_done`, or until the grammar is refused."""
        grammar = self.grammar
        while not is_done():
            if not grammar.get_ready(self._wait_s if self.spent_s < self._max_spent_s else 0.0):
                raise NotYetError
            if not grammar.session or is_done():
                return
            grammar.send(ask(grammar.session))


class _Path:
    """The tokens that a matcher has taken, as a linked list. It is what a new child replays."""

    __slots__ = ("before", "held", "token")

    def __init__(self, before: "_Path | None" = None, token: int = -1) -> None:
        self.before = before
        self.token = token
        self.held: weakref.ref[Held] | None = None

    def walk(self, session: Session) -> tuple[int, list[int]]:
        """Gives the nearest earlier matcher that the child holds, and the tokens since."""
        path = self
        tokens = []
        while path.before:
            tokens.append(path.token)
            path = path.before
            if path.held and (held := path.held()) and held.session is session:
                return held.number, tokens[::-1]
        return START, tokens[::-1]


class GrammarState:
    """A grammar's position after some tokens. It never changes: a step gives a new state.

    A step costs nothing. Its mask is fetched from the grammar's child when it is first needed.
    """

    def __init__(
        self,
        use: GrammarUse,
        reasoning: Reasoning | None,
        path: _Path | None = None,
        held: Held | None = None,
    ) -> None:
        self.use = use
        self.spec = use.spec
        self._reasoning = reasoning
        self._path = path or _Path()
        self._held = held  # its matcher, or an earlier one to walk from
        self._mask: Mask | None = None
        self._next: dict[int, GrammarState] = {}  # so that committing a path reuses its masks
        self._respellings: dict[int, list[int]] = {}
        if reasoning and reasoning.is_open:
            free = use.all_tokens & ~use.eos  # ending here would skip the grammar
            self._mask = 1 << reasoning.label[0] if reasoning.label else free, 0, None

    def detached(self) -> "GrammarState":
        """Returns an equal state, so that this one does not keep alive those that follow it."""
        return GrammarState(self.use, self._reasoning, self._path, self._held)

    @property
    def mask(self) -> int:
        """The allowed tokens, with bit t for token t. It is 0 if the grammar has failed."""
        return (self._mask or self._fetched())[0]

    @property
    def closers(self) -> int:
        """Allowed tokens that must gain nothing from the mask. See `openers.py`."""
        return (self._mask or self._fetched())[1]

    @property
    def error(self) -> RequestError | None:
        """Why the mask is empty, if it is."""
        allowed, _, error = self._mask or self._fetched()
        if allowed:
            return None
        error = error or RequestError("invalid_request", "it allows no token")
        return RequestError(error.code, f"the grammar cannot go on: {error.detail}")

    @property
    def forced(self) -> int | None:
        """The only token allowed. Masked decoding could give no other, so it needs no pass.

        Within forced text, llguidance's mask allows only the tokenizer's own split of it.
        """
        return self.mask.bit_length() - 1 if self.mask.bit_count() == 1 else None

    def allows(self, token: int) -> bool:
        """Whether the mask has the token. `validate_tokens` would also pass other spellings."""
        return bool(self.mask >> token & 1)

    def after(self, token: int) -> "GrammarState":
        if token not in self._next:
            reasoning = self._reasoning
            path = self._path if reasoning and reasoning.holds(token) else _Path(self._path, token)
            reasoning = reasoning.after(token) if reasoning else None
            self._next[token] = GrammarState(self.use, reasoning, path, self._held)
        return self._next[token]

    def after_all(self, tokens: Iterable[int]) -> "GrammarState":
        return reduce(GrammarState.after, tokens, self)

    def fetch(self, states: Sequence["GrammarState"], *, follows_forced: bool = True) -> None:
        """Gets the masks of this request's `states` in one hop. Parents should come first."""

        def missing() -> list[GrammarState]:
            return [state for state in states if state._mask is None]

        self.use.run(lambda: not missing(), lambda to: self._ask(to, missing(), follows_forced))
        for state in missing():
            state._mask = 0, 0, self.use.grammar.refusal

    def respelling(self, token: int, recent: Sequence[int]) -> list[int]:
        """Gives the tokenizer's split of `token` and the text that it forces, if it forces any."""
        use, after, found = self.use, self.after(token), self._respellings

        def ask(session: Session) -> Call:
            args = *after._path.walk(session), list(recent)
            keep = partial(found.__setitem__, token)
            return Call(use, Matchers.respell, args, keep, lambda _: keep([]))

        if not (after._reasoning or after._path is self._path):
            use.run(lambda: token in found, ask)
        return found.get(token, [])

    def _fetched(self) -> Mask:
        self.fetch([self])
        assert self._mask
        return self._mask

    def _ask(self, session: Session, states: list["GrammarState"], follows_forced: bool) -> Call:
        use = self.use
        is_careful = use.has_ended_a_child
        states = states[:1] if is_careful else states
        walks = []
        for state in states:
            follows = follows_forced and not (is_careful or state._next or state._reasoning)
            walks.append(Walk(*state._path.walk(session), next(session.numbers), follows))
            state._hold(session, walks[-1].number)

        def on_result(result: tuple[list[list[Mask]], float]) -> None:
            use.spent_s += result[1]
            for state, walk, masks in zip(states, walks, result[0], strict=True):
                state._take(masks[0])
                for step, mask in enumerate(masks[1:]):
                    state = state.after(masks[step][0].bit_length() - 1)
                    state._hold(session, walk.number + 1 + step)
                    state._take(mask)

        def on_ending(ending: ChildEndedError) -> None:
            use.has_ended_a_child = True
            if is_careful:
                states[0]._mask = 0, 0, ending.refusal("to find the next tokens")

        args = walks, session.take_dropped(), self.spec.is_fixed_json
        return Call(use, Matchers.masks, args, on_result, on_ending)

    def _hold(self, session: Session, number: int) -> None:
        self._held = Held(session, number)
        self._path.held = weakref.ref(self._held)

    def _take(self, mask: Mask) -> None:
        allowed, closers, error = mask
        if self._reasoning and not error:
            for token in self._reasoning.beside_reply:
                allowed |= 1 << token
        if self.spec.ignore_eos:
            allowed = allowed & ~self.use.eos or allowed
        self._mask = allowed, closers, error
