"""The rules that llguidance's parser gets, once a grammar is cut into terminals."""

from typing import NamedTuple


class Symbol(NamedTuple):
    """A terminal or a rule by its name in Lark, and how often it comes."""

    name: str
    low: int = 1
    high: int | None = 1
    may_be_empty: bool = False  # in a single turn

    def __str__(self) -> str:
        return self.name + count(self.low, self.high)


Symbols = tuple[Symbol, ...]
Productions = dict[str, list[Symbols]]  # each rule's alternatives; any other name is a terminal


def count(low: int, high: int | None) -> str:
    signs = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return signs.get((low, high), f"{{{low},{high or ''}}}")


def leading_to(rules: Productions, targets: set[str]) -> set[str]:
    """Gives the targets, and the rules that use one of them, however indirectly."""
    users: dict[str, set[str]] = {}
    for name, alternatives in rules.items():
        for symbols in alternatives:
            for symbol in symbols:
                users.setdefault(symbol.name, set()).add(name)
    found = set(targets)
    queue = list(targets)
    for name in queue:  # grows as it goes
        new = users.get(name, set()) - found
        found |= new
        queue += new
    return found
