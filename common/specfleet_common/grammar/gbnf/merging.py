"""Finds the loops whose greed is harmless where they follow themselves.

In `(text | element)*` with `text ::= [^<]+`, one `text` can follow another, and a greedy lexer
never sees that. No text is lost, since the two could as well be one. Cutting such a loop would be
slow: the parser would try every way to split the text.
"""

from collections.abc import Callable, Mapping
from itertools import islice

from specfleet_common.grammar.gbnf.rules import Item, Joint, Rule, nullable


class Merging:
    """Tells which of a grammar's unbounded loops merge. `spend` is told of the steps that takes."""

    def __init__(
        self, rules: list[Rule], uses: Mapping[Rule, list[Joint]], spend: Callable[[int], None]
    ) -> None:
        self._uses = uses
        self._spend = spend
        self._may_be_empty = nullable(rules)
        self._known: dict[Joint, bool] = {}

    def merges(self, loop: Joint) -> bool:
        """Whether, wherever two runs of the loop meet, one can take the text of both."""
        if loop not in self._known:
            starts, ends = self._edge(loop, at_start=True), self._edge(loop, at_start=False)
            self._known[loop] = all(self._merges_after(use, loop, starts, ends) for use in ends)
        return self._known[loop]

    def _merges_after(
        self, left: Joint, loop: Joint, starts: dict[Joint, bool], ends: dict[Joint, bool]
    ) -> bool:
        """A run can give its text away if it is all of a turn that can be left out."""
        if left != loop and left.item.repeats and left in starts:
            may_lose_a_turn = left.item.low <= 1 or self._is_optional(left.item)
            if not (may_lose_a_turn and (starts[left] or ends[left])):
                return False
        items = left.rule.alternatives[left.alternative]
        for place in range(left.place + 1, len(items)):
            self._spend(1)
            right = left._replace(place=place)
            if right in starts and not (
                (starts[right] and self._is_optional(right.item))
                or (ends[left] and self._is_optional(left.item))
            ):
                return False
            if not self._is_optional(right.item):
                break
        return True

    def _edge(self, loop: Joint, at_start: bool) -> dict[Joint, bool]:
        """Gives the items whose turn a run can start, or end, and whether it is then all of it."""
        found = {loop: True}
        is_all_of: dict[Rule, bool] = {}
        queue = [loop]
        for joint in queue:  # grows as it goes
            items = joint.rule.alternatives[joint.alternative]
            num_before, num_after = joint.place, len(items) - joint.place - 1
            outside = islice(items, num_before) if at_start else islice(reversed(items), num_after)
            self._spend(1 + len(items))
            if not all(map(self._is_optional, outside)):
                continue
            is_all = found[joint] and (joint == loop or not joint.item.repeats)
            is_all &= not (num_after if at_start else num_before)
            is_all &= is_all_of.get(joint.rule, True)
            if is_all_of.get(joint.rule) != is_all:
                is_all_of[joint.rule] = is_all
                found |= dict.fromkeys(self._uses[joint.rule], is_all)
                queue += self._uses[joint.rule]
        return found

    def _is_optional(self, item: Item) -> bool:
        return not item.low or item.atom in self._may_be_empty
