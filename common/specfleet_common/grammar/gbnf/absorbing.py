"""Drops the recursive alternatives that add no text to a loop over a class.

In `inline+` with `inline ::= [^\\n]+ | "*" inline+ "*"`, the class takes the stars as well, so the
second alternative adds nothing. The parser would still follow every way to pair the stars.
"""

from specfleet_common.grammar.gbnf.rules import Characters, Item, Ranges, Rule, nullable, without

_MAX_STEPS = 100_000  # after these, the remaining rules stay as they are


def drop_absorbed(rules: list[Rule]) -> None:
    """Rewrites the rules in place. Takes the rules with the root first."""
    unlooped = _unlooped(rules)
    may_be_empty = nullable(rules)
    steps_left = _MAX_STEPS

    def is_absorbed(items: list[Item], rule: Rule, singles: Ranges) -> bool:
        """Whether they recurse, and have nothing but such characters or turns of the loop."""
        nonlocal steps_left
        if all(not item.low or item.atom in may_be_empty for item in items):
            return False
        seen = set()
        queue = [item.atom for item in items]
        for atom in queue:  # grows as it goes
            steps_left -= 1 + len(singles) + (0 if isinstance(atom, Rule) else len(atom.ranges))
            if steps_left < 0:
                return False
            if not isinstance(atom, Rule):
                if not isinstance(atom, Characters) or without(atom.ranges, singles):
                    return False
            elif atom not in seen:
                seen.add(atom)
                if atom is not rule or rule in unlooped:
                    queue += [item.atom for others in atom.alternatives for item in others]
        return rule in seen

    for rule in rules:
        classes = [_class_of(items) for items in rule.alternatives]
        if rule in unlooped:  # one turn has to take the whole text
            singles = next((ranges for ranges, is_loop in classes if is_loop), ())
        else:
            singles = tuple(span for ranges, _ in classes for span in ranges)
        if singles:
            rule.alternatives = [
                items for items in rule.alternatives if not is_absorbed(items, rule, singles)
            ]


def _unlooped(rules: list[Rule]) -> set[Rule]:
    """Gives the rules with a use that is not a whole turn of an open loop."""
    queue = [rules[0]]
    sole: dict[Rule, list[Rule]] = {rule: [] for rule in rules}  # those that are an alternative
    for rule in rules:
        for items in rule.alternatives:
            for item in items:
                if isinstance(item.atom, Rule) and not item.is_open_loop:
                    (sole[rule] if len(items) == 1 and item.is_once else queue).append(item.atom)
    for rule in queue:  # grows as it goes
        queue += sole.pop(rule, ())
    return set(queue)


def _class_of(items: list[Item]) -> tuple[Ranges, bool]:
    """Gives the class of an alternative that is no more than that, and whether it loops over it."""
    is_loop = False
    for _ in range(4):  # rules and brackets to look through
        if len(items) != 1 or items[0].low > 1 or items[0].high == 0:
            break
        atom = items[0].atom
        is_loop |= items[0].is_open_loop
        if isinstance(atom, Characters):
            return atom.ranges, is_loop
        if not isinstance(atom, Rule) or len(atom.alternatives) != 1:
            break
        items = atom.alternatives[0]
    return (), False
