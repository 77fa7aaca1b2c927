"""Finds the loops that stay greedy, since the parser could not bear the counts if they were cut.

In `item ("," item)*` with `item ::= [^;]{1,200}`, it would keep a count of characters from each
comma. In `item ("," item){0,50}` with `item ::= [^;]+`, it would keep each possible count of items.
Either passes its limit within a line or two. A greedy `item` takes the commas: the output still
matches, but texts are lost.
"""

from collections.abc import Callable, Container, Iterable

from specfleet_common.grammar.gbnf.automaton import Automaton
from specfleet_common.grammar.gbnf.rules import Joint, Rule, reachable

MAX_CUT_COUNT = 20
_MIN_BYTES = 26  # a class with fewer than the letters is in too few tokens to cost that much


class Counts:
    """Tells which loops stay greedy. `spend` is told of the steps that takes."""

    def __init__(
        self, rules: list[Rule], automaton: Automaton, spend: Callable[[int], None]
    ) -> None:
        self._automaton = automaton
        self._spend = spend
        self._rules_within: dict[Joint, set[Rule]] = {}  # for each long count of a rule
        for rule in rules:
            for alternative, items in enumerate(rule.alternatives):
                for place, item in enumerate(items):
                    if isinstance(item.atom, Rule) and (item.high or 0) > MAX_CUT_COUNT:
                        within = set(reachable(item.atom))
                        spend(len(within))
                        self._rules_within[Joint(rule, alternative, place, is_loop=True)] = within

    def stays_greedy(self, joint: Joint) -> bool:
        """Whether a class can take the text between two runs of its loop, and a count is long."""
        for state in self._automaton.repeated.get(joint, ()):
            own_bytes = self._automaton.bytes_before(state)
            if own_bytes.bit_count() < _MIN_BYTES:
                continue
            if joint.item.high is None:
                self._spend(len(self._rules_within))
                counts = {at for at, within in self._rules_within.items() if joint.rule in within}
                if counts and self._comes_back_by(state, own_bytes, joint, counts):
                    return True
            # A count that can follow itself directly is left to `Turns`.
            elif (
                joint.item.high > MAX_CUT_COUNT
                and self._distances([state], own_bytes, {joint}).get(state, 0) > 1
            ):
                return True
        return False

    def _comes_back_by(self, state: int, own_bytes: int, loop: Joint, counts: set[Joint]) -> bool:
        """Whether the class's own bytes lead back to its state by a turn of one of the counts."""
        reached = [state, *self._distances([state], own_bytes, {loop})]
        past_counts = self._automaton.up_to(reached, counts)[2]
        return state in self._distances(past_counts, own_bytes, {loop})

    def _distances(
        self, states: Iterable[int], own_bytes: int, barred: Container[Joint]
    ) -> dict[int, int]:
        """Gives the states that one or more of these bytes lead to, and how many it takes."""
        found: dict[int, int] = {}
        front = set(states)
        distance = 0
        while front:
            distance += 1
            moves = self._automaton.up_to(front, barred)[0]
            after = (each for bytes_, each in moves.items() if bytes_ & own_bytes)
            front = {state for each in after for state in each if state not in found}
            found |= dict.fromkeys(front, distance)
        return found
