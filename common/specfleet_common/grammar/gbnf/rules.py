"""A GBNF grammar as flat rules: each group in brackets is a rule of its own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from specfleet_common.grammar.limits import productive

Ranges = tuple[tuple[int, int], ...]  # inclusive, sorted, and apart from each other


@dataclass(frozen=True)
class Characters:
    """Any one of some code points."""

    ranges: Ranges


@dataclass(frozen=True)
class Tokens:
    """Any one of some token ids."""

    ranges: Ranges


@dataclass(eq=False)
class Rule:
    """A rule, or a group within the rule of that name."""

    name: str
    line: int
    alternatives: list[list["Item"]]
    is_group: bool = True

    def used(self) -> Iterator["Rule"]:
        for items in self.alternatives:
            yield from (item.atom for item in items if isinstance(item.atom, Rule))

    def group(self, alternatives: list[list["Item"]]) -> "Rule":
        return Rule(self.name, self.line, alternatives)


class Item(NamedTuple):
    """An atom, and how often it comes."""

    atom: Characters | Tokens | Rule
    low: int = 1
    high: int | None = 1

    @property
    def is_once(self) -> bool:
        return self.low == self.high == 1

    @property
    def repeats(self) -> bool:
        return self.high is None or self.high > 1

    @property
    def is_open_loop(self) -> bool:
        """Whether one of its turns can always become several."""
        return self.high is None and self.low <= 1


class Joint(NamedTuple):
    """The gap before an item of a rule's alternative, or the one between the item's turns."""

    rule: Rule
    alternative: int
    place: int
    is_loop: bool = False

    @property
    def item(self) -> Item:
        return self.rule.alternatives[self.alternative][self.place]


@dataclass(frozen=True)
class Vocabulary:
    """What a grammar needs to know of a tokenizer, if it refers to tokens."""

    size: int
    eos_tokens: tuple[int, ...]
    find: Callable[[str], int | None]  # the id of a text that is one token


def reachable(root: Rule) -> list[Rule]:
    """Lists the root and the rules that it leads to, the nearest first."""
    rules = [root]
    seen = {root}
    for rule in rules:  # grows as it goes
        for used in rule.used():
            if used not in seen:
                seen.add(used)
                rules.append(used)
    return rules


def nullable(rules: list[Rule]) -> set[Characters | Tokens | Rule]:
    """Gives the rules that take the empty text."""
    return productive(
        (rule, [item.atom for item in items if item.low])
        for rule in rules
        for items in rule.alternatives
    )


def without(ranges: Iterable[tuple[int, int]], holes: Iterable[tuple[int, int]]) -> Ranges:
    """Gives what is in `ranges` and not in `holes`. A range that runs backwards is empty."""
    edges = sorted(
        (at, step * is_kept, step * (not is_kept))
        for is_kept, spans in ((True, ranges), (False, holes))
        for low, high in spans
        if low <= high
        for at, step in ((low, 1), (high + 1, -1))
    )
    found: list[tuple[int, int]] = []
    num_ranges = num_holes = start = 0
    for at, range_step, hole_step in edges:
        if num_ranges and not num_holes and start < at:
            is_adjacent = found and found[-1][1] == start - 1
            found.append((found.pop()[0] if is_adjacent else start, at - 1))
        num_ranges += range_step
        num_holes += hole_step
        start = at
    return tuple(found)
