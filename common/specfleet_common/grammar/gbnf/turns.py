"""Finds the loops that need not repeat, since a loop around them does.

`(text | element)*` with `text ::= [^<]+` can split a text in any way. That is free while `text` is
a terminal. Once it is cut, the parser follows every split, and passes its limit within a line or
two. `([^<] | element)*` takes the same terminals in the same order, in only one way.
"""

from specfleet_common.grammar.gbnf.cuts import Cuts
from specfleet_common.grammar.gbnf.rules import Joint, Rule, nullable

# Each is written twice, which adds to the depth that llguidance's stack has to bear.
_MAX_RULES = 200


class Turns:
    """The `rules` that can be simpler as a turn of an open loop, and the `items` that make them so.

    There each such item comes once at most, and its rule, if among `rules`, is a turn too.
    """

    def __init__(self, rules: list[Rule], cuts: Cuts) -> None:
        self.rules: set[Rule] = set()
        self.items: set[Joint] = set()
        fillers = _fillers(rules)
        queue = [joint for joint in fillers & cuts.joints if joint.item.repeats]
        for joint in queue:  # grows as it goes
            self.items.add(joint)
            if joint.rule not in self.rules:
                self.rules.add(joint.rule)
                queue += fillers.intersection(cuts.uses[joint.rule])
        if len(self.rules) > _MAX_RULES:
            self.rules.clear()
            self.items.clear()


def _fillers(rules: list[Rule]) -> set[Joint]:
    """Gives the items of which one turn can be all of its rule's text."""
    may_be_empty = nullable(rules)
    found = set()
    for rule in rules:
        for alternative, items in enumerate(rule.alternatives):
            needed = [
                n for n, item in enumerate(items) if item.low and item.atom not in may_be_empty
            ]
            for place in () if len(needed) > 1 else needed or range(len(items)):
                if items[place].low <= 1:
                    found.add(Joint(rule, alternative, place, is_loop=True))
    return found
