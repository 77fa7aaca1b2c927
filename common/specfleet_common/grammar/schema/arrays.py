"""Decides which schemas apply to each item of an array.

llguidance knows a schema for each of the first items and one for the rest. So `contains` becomes
one such layout for each choice of the places that match.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, combinations, islice, permutations, product
from typing import Any

from specfleet_common.grammar.schema.bounds import size_range, types_of, values_of
from specfleet_common.grammar.schema.evaluated import unevaluated
from specfleet_common.grammar.schema.logic import Logic
from specfleet_common.grammar.schema.node import WORDS, Node, Shape, Value, gather, names, refusal
from specfleet_common.grammar.schema.scalars import allows, path_of, sizes

_MAX_PLACES = 16  # that one `contains` chooses among
_MAX_LAYOUTS = 128
_MAX_TRIES = 2_000
_MAX_UNCOUNTED = 1_000
_MAX_ANY_ORDER = 5
_MAX_UNIQUE = 10


@dataclass(frozen=True)
class ArrayLayout:
    """The schemas that apply to each of an array's first items, and to the rest."""

    prefix: tuple[Shape, ...]
    rest: Shape
    min_items: int

    def item(self, index: int) -> Shape:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True)
class _Placement:
    """Where the items stand that must meet a `contains`, and those that may."""

    must: tuple[int, ...]
    may: range = range(0)


@dataclass(frozen=True)
class _Contains:
    """A `contains` with its counts."""

    schema: Node
    least: int
    most: Any  # infinite, if no array could pass it

    def starting_at(self, start: int) -> _Placement:
        end = start + self.least
        uncounted = 0 if self.most == math.inf else min(self.most - self.least, _MAX_UNCOUNTED)
        return _Placement(tuple(range(start, end)), range(end, end + uncounted))

    def among(self, places: list[int]) -> Iterator[_Placement]:
        most = self.least if self.most == math.inf else min(self.most, len(places))
        for count in range(self.least, most + 1):
            yield from map(_Placement, combinations(places, count))

    def elsewhere(self) -> Shape:
        return () if self.most == math.inf else (self.schema.negation(),)


def lay_out_arrays(shape: Shape, logic: Logic) -> Iterator[ArrayLayout]:
    """Yields the layouts of a shape's arrays: several if it has `contains`."""
    plain = _plain_layout(shape, logic)
    high = size_range(shape, "Items")[1]
    wanted = [_contains(node, high) for node in shape if "contains" in node.keywords]
    wanted = [one for one in wanted if one.least or one.most < math.inf]
    if any(one.least > min(one.most, high) for one in wanted):
        return
    first = tuple(one.starting_at(0) for one in wanted)
    yield _placed(plain, wanted, first)
    if not wanted or not logic.affords(1):  # the search itself may be what fails the schema
        return
    seen = {first}
    num_layouts = 1
    for placements in islice(_placements(plain, wanted, high, logic), _MAX_TRIES):
        logic.spend(len(wanted), shape)
        if placements in seen:
            continue
        seen.add(placements)
        layout = _placed(plain, wanted, placements)
        needed = map(layout.item, range(layout.min_items))
        if layout.min_items > high or any(map(logic.is_impossible, needed)):
            continue
        # llguidance writes out every item up to the last that it has to count.
        length = max(len(layout.prefix), layout.min_items) if high == math.inf else high
        if num_layouts == _MAX_LAYOUTS or not logic.affords(length):
            return
        num_layouts += 1
        yield layout


def unique_arrays(shape: Shape, layouts: list[ArrayLayout], logic: Logic) -> list[list[Any]]:
    """Writes out every allowed list of distinct items, since a grammar cannot remember items."""
    high = size_range(shape, "Items")[1]
    why = f"is supported only for items from an enum of up to {_MAX_UNIQUE} values"
    too_many = refusal(path_of(shape, "uniqueItems"), "uniqueItems", why)
    choices: dict[Shape, dict[Value, None]] = {}
    for layout in layouts:
        for item in map(layout.item, range(min(len(layout.prefix) + 1, high))):
            if item not in choices:
                if (found := _few_values(item, logic)) is None:
                    raise too_many
                choices[item] = found
            if not choices[item]:
                break
    # The items after the prefix come first, for they have the enum's order.
    rests = [choices.get(layout.rest, {}) for layout in layouts]
    values = list(dict.fromkeys(chain(*rests, *choices.values())))
    num_values = sum(kind != "null" for kind, _ in values)
    if num_values > _MAX_UNIQUE or (num_values > _MAX_ANY_ORDER and names(shape, "prefixItems")):
        raise too_many
    pick = permutations if num_values <= _MAX_ANY_ORDER else combinations
    lists = [items for n in range(min(high, len(values)) + 1) for items in pick(values, n)]
    logic.spend(len(lists) * (len(layouts) - 1), shape)
    return [
        [constant for _, constant in items]
        for items in lists
        if any(
            len(items) >= layout.min_items
            and all(value in choices[layout.item(index)] for index, value in enumerate(items))
            for layout in layouts
        )
    ]


def _few_values(item: Shape, logic: Logic) -> dict[Value, None] | None:
    """Lists the values of an item, or returns None if they are not all scalar constants."""
    values: dict[Value, None] = {}
    for option in logic.alternatives(item):
        types = types_of(option)
        found = values_of(option, types)
        if found is None:
            if types - {"boolean", "null"}:
                return None
            found = [w for w in WORDS if w[0] in types and w not in names(option, "exclude")]
        values |= dict.fromkeys(value for value in found if allows(option, value))
    return values


def _plain_layout(shape: Shape, logic: Logic) -> ArrayLayout:
    """Lays out all but `contains`, which only exempts its matches from `unevaluatedItems`."""
    tuples = [(node.get("prefixItems"), gather((node,), "items")) for node in shape]
    for use in unevaluated(shape, "unevaluatedItems"):
        evaluated: list[Node] = max(gather(use.evaluators, "prefixItems"), key=len, default=[])
        rest = logic.any_of((use.schema, *gather(use.evaluators, "evaluates")))
        tuples.append((evaluated, [rest]))
    tuples = [(prefix, rest) for prefix, rest in tuples if prefix or rest]
    length = max((len(prefix) for prefix, _ in tuples), default=0)
    *prefix, last = (
        tuple(node for prefix, rest in tuples for node in prefix[index : index + 1] or rest)
        for index in range(length + 1)
    )
    return ArrayLayout(tuple(prefix), last, size_range(shape, "Items")[0])


def _contains(node: Node, high: float) -> _Contains:
    least = node.get("minContains", 1)
    sizes((node.derive(minContains=least),), "Contains")  # refuses one over the limit
    most = node.get("maxContains", math.inf)
    return _Contains(node.get("contains"), least, most if most < high else math.inf)


def _placements(
    plain: ArrayLayout, wanted: list[_Contains], high: float, logic: Logic
) -> Iterator[tuple[_Placement, ...]]:
    """Yields a placement for each `contains`: first one after another, then all the early ones."""
    for start in (0, len(plain.prefix)):
        in_turn = []
        for one in wanted:
            in_turn.append(one.starting_at(start))
            start += one.least
        yield tuple(in_turn)
    indices = range(int(min(high, len(plain.prefix) + _MAX_PLACES)))
    places = [
        [index for index in indices if not logic.is_impossible((*plain.item(index), one.schema))]
        for one in wanted
    ]
    for width in range(1, _MAX_PLACES + 1):
        choices = (one.among(at[:width]) for one, at in zip(wanted, places, strict=True))
        yield from product(*(islice(choice, _MAX_TRIES) for choice in choices))


def _placed(
    plain: ArrayLayout, wanted: list[_Contains], placements: tuple[_Placement, ...]
) -> ArrayLayout:
    needed = max((one.must[-1] + 1 for one in placements if one.must), default=0)
    length = max(len(plain.prefix), needed, *(one.may.stop for one in placements if one.may))
    prefix = [plain.item(index) for index in range(length)]
    rest = plain.rest
    for one, placement in zip(wanted, placements, strict=True):
        must = set(placement.must)
        for index in range(length):
            if index in must:
                prefix[index] += (one.schema,)
            elif index not in placement.may:
                prefix[index] += one.elsewhere()
        rest += one.elsewhere()
    return ArrayLayout(tuple(prefix), rest, max(plain.min_items, needed))
