"""Splits a wide class whose loop was cut, so that most of its text is still the lexer's.

`[^<]+` beside optional spaces has to end wherever a space could be theirs. Cut at every character,
it makes the parser run all over the vocabulary. `([^< ]+ | " ")+` takes the same texts, and only
its outer loop needs the cut.
"""

from dataclasses import dataclass

from specfleet_common.grammar.gbnf.rules import Characters, Item, Joint, Rule, without

_NUM_ASCII = 128


def is_wide(first_bytes: int) -> bool:
    return first_bytes.bit_count() > _NUM_ASCII // 2


@dataclass(frozen=True)
class Split:
    """A loop, and a group that can stand for its atom. The group starts with a run of a class."""

    loop: Joint
    original: Item
    group: Rule

    @property
    def run(self) -> Joint:
        return Joint(self.group, 0, 0, is_loop=True)

    def apply(self) -> None:
        self._put(self.original._replace(atom=self.group))

    def undo(self) -> None:
        self._put(self.original)

    def _put(self, item: Item) -> None:
        self.loop.rule.alternatives[self.loop.alternative][self.loop.place] = item


def split_at(loop: Joint, stops: int) -> Split | None:
    """Splits an unbounded loop at some ASCII bytes, if a turn of it can be a single character."""
    item = loop.item
    ranges: list[tuple[int, int]] = []
    others = []
    for items in item.atom.alternatives if isinstance(item.atom, Rule) else [[Item(item.atom)]]:
        if len(items) == 1 and items[0].is_once and isinstance(items[0].atom, Characters):
            ranges += items[0].atom.ranges
        else:
            others.append(list(items))
    inside = without(ranges, [(byte, byte) for byte in range(_NUM_ASCII) if stops >> byte & 1])
    if item.low > 1 or not inside:  # a run would count as a single turn
        return None
    if outside := without(ranges, inside):
        others.append([Item(Characters(outside))])
    if not others:
        return None
    return Split(loop, item, loop.rule.group([[Item(Characters(inside), 1, None)], *others]))
