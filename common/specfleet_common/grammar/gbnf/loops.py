"""Turns a rule that ends in itself into a loop: `a ::= x a | y` becomes `a ::= x* y`.

GBNF's authors repeat in this way, since llama.cpp has no left recursion. It would cost llguidance's
parser more at each turn, and a loop can be part of a terminal.
"""

from specfleet_common.grammar.gbnf.rules import Item, Rule

_Alternatives = list[list[Item]]


def make_loop(rule: Rule) -> None:
    """Rewrites a rule in place, also through groups as in `x ("," a)?`. It must be able to end."""
    tails = [rule]
    for tail in tails:  # grows as it goes
        tails += [last for items in tail.alternatives if (last := _last(items)) and last.is_group]
    # For the rule and each group that can end it: what comes before another turn, and what ends it.
    halves: dict[Rule | None, tuple[_Alternatives, _Alternatives]] = {rule: ([[]], [])}
    for tail in reversed(tails):
        turns: _Alternatives = []
        exits: _Alternatives = []
        for items in tail.alternatives:
            inner_turns, inner_exits = halves.get(_last(items), ([], []))
            if not inner_turns:
                exits.append(items)
                continue
            start = items[:-1]
            turns.append([*start, Item(rule.group(inner_turns))])
            if inner_exits:
                exits.append([*start, Item(rule.group(inner_exits))])
            if not items[-1].low:
                exits.append(start)
        halves[tail] = turns, exits
    if turns:
        ending = Item(rule.group(exits))
        # `a ::= a x a | y` is `(y x)* y`: the first `a` can leave its turns to this loop.
        turns = [[ending, *items[1:]] if items[:1] == [Item(rule)] else items for items in turns]
        rule.alternatives = [[Item(rule.group(turns), 0, None), ending]]


def _last(items: list[Item]) -> Rule | None:
    """Gives the rule that ends an alternative, if it comes once at most."""
    if items and not items[-1].repeats and isinstance(items[-1].atom, Rule):
        return items[-1].atom
    return None
