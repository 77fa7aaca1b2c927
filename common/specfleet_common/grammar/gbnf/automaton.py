"""A GBNF grammar as a finite automaton, which takes all of its texts and some more.

It forgets counts and where a recursion returns to, and knows a character by its first byte alone,
since that is where the lexer decides.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import lru_cache

from specfleet_common.grammar.gbnf.rules import Characters, Joint, Rule, Tokens

States = frozenset[int]
# The states that come next, by the bytes that lead to them: bit b for byte b.
Moves = dict[int, States]

_TOKEN_BYTE = 0xFF  # to the lexer, a token that is named by its id starts with this


class Automaton:
    """A `shared` rule has one set of states, and any other has one for each use.

    The root is the first of `shared`. `spend` is told of the steps that are taken.
    """

    def __init__(self, shared: list[Rule], spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._links: list[list[tuple[int, Joint | None]]] = []  # these take no text
        self._reads: dict[int, tuple[int, int]] = {}  # a state's bytes, and the state after them
        self.loops: dict[int, Joint | None] = {}  # the innermost unbounded one around such a state
        # The states after a character, by the innermost repeat around it.
        self.repeated: dict[Joint, list[int]] = defaultdict(list)
        self._beyond: dict[States, Moves] = {}
        self._shared = {rule: self._pair() for rule in shared}
        self.start = frozenset([self._shared[shared[0]][0]])
        self._unbuilt: list[tuple[Rule, int, int, Joint | None, Joint | None]] = [
            (rule, start, end, None, None) for rule, (start, end) in self._shared.items()
        ]
        while self._unbuilt:
            self._build(*self._unbuilt.pop())

    def up_to(
        self, states: Iterable[int], cuts: Container[Joint]
    ) -> tuple[Moves, dict[Joint, int], States]:
        """Gives the moves that pass no cut, their bytes by last joint, and the states past cuts."""
        last_joints: dict[int, Joint | None] = dict.fromkeys(sorted(states))
        queue = list(last_joints)
        bytes_after: dict[Joint, int] = defaultdict(int)
        past = set()
        for state in queue:  # grows as it goes
            if state in self._reads and (last := last_joints[state]):
                bytes_after[last] |= self._reads[state][0]
            for other, joint in self._links[state]:
                if joint in cuts:
                    past.add(other)
                elif other not in last_joints:
                    last_joints[other] = joint or last_joints[state]
                    queue.append(other)
        self._spend(len(queue) + len(past))
        return self._moves(queue), bytes_after, frozenset(past)

    def beyond(self, states: States) -> Moves:
        """Gives all the moves from some states, whatever joints they pass."""
        if states not in self._beyond:
            self._beyond[states] = self.up_to(states, ())[0]
        return self._beyond[states]

    def bytes_before(self, state: int) -> int:
        """Gives the bytes of the character that leads to a state."""
        return self._reads[state - 1][0]  # the two states of an item are made as a pair

    def _moves(self, states: list[int]) -> Moves:
        moves = defaultdict(list)
        for state in states:
            if read := self._reads.get(state):
                moves[read[0]].append(read[1])
        return {first_bytes: frozenset(after) for first_bytes, after in moves.items()}

    def _pair(self) -> tuple[int, int]:
        self._links += [], []
        return len(self._links) - 2, len(self._links) - 1

    def _build(
        self, rule: Rule, start: int, end: int, outer_loop: Joint | None, outer_repeat: Joint | None
    ) -> None:
        links = self._links
        for alternative, items in enumerate(rule.alternatives):
            self._spend(1 + 4 * len(items))
            before = start
            for place, item in enumerate(items):
                entry, exit_ = self._pair()
                links[before].append((entry, Joint(rule, alternative, place) if place else None))
                loop, repeat = outer_loop, outer_repeat
                if item.repeats:
                    turn = Joint(rule, alternative, place, is_loop=True)
                    links[exit_].append((entry, turn))
                    loop = turn if item.high is None else loop
                    repeat = turn
                if not item.low:
                    links[entry].append((exit_, None))
                if not isinstance(item.atom, Rule):
                    self._reads[entry] = _first_bytes(item.atom), exit_
                    self.loops[exit_] = loop
                    if repeat:
                        self.repeated[repeat].append(exit_)
                elif item.atom in self._shared:
                    links[entry].append((self._shared[item.atom][0], None))
                    links[self._shared[item.atom][1]].append((exit_, None))
                else:
                    self._unbuilt.append((item.atom, entry, exit_, loop, repeat))
                before = exit_
            links[before].append((end, None))


@lru_cache(maxsize=4096)
def _first_bytes(atom: Characters | Tokens) -> int:
    if isinstance(atom, Tokens):
        return 1 << _TOKEN_BYTE
    found = 0
    for low, high in atom.ranges:
        found |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return found
