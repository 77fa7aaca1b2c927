"""Resolves `allOf`, `anyOf`, `oneOf` and `not` into alternatives that hold only plain keywords.

An alternative may be left out, which narrows the schema. None is added that admits a wrong value.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from specfleet_common.grammar.schema.node import (
    ANYTHING,
    NOTHING,
    NUMBERS,
    TYPES,
    Node,
    Shape,
    Value,
    gather,
    names,
    refusal,
)

MAX_STEPS = 1_000_000
_MATCH_STEPS = 20  # what trying one pattern costs
# The ways to miss several schemas multiply, and a few of them leave the model choice enough.
_MAX_WAYS_TO_MISS = 32
_PROOF_DEPTH = 3
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {opposite: bound for bound, opposite in _OPPOSITES.items()}


def types_of(shape: Shape) -> set[str]:
    """Returns the types that the `type` keywords and the bounds leave."""
    types = set(TYPES).intersection(*gather(shape, "type"))
    for kind, size in _SIZES.items():
        if kind in types:
            low, high = size_range(shape, size)
            if low > high:
                types.remove(kind)
    if types & NUMBERS:
        (low, low_open), (high, high_open) = number_range(shape)
        if low > high or (low == high and (low_open or high_open)):
            types -= NUMBERS
    return types


def size_range(shape: Shape, size: str) -> tuple[int, Any]:
    low = max(gather(shape, f"min{size}"), default=0)
    return low, min(gather(shape, f"max{size}"), default=math.inf)


def number_range(shape: Shape) -> tuple[tuple[Any, bool], tuple[Any, bool]]:
    """Returns each end of the numbers' range, and whether it is exclusive."""
    open_lows, open_highs = gather(shape, "exclusiveMinimum"), gather(shape, "exclusiveMaximum")
    low = max(gather(shape, "minimum") + open_lows, default=-math.inf)
    high = min(gather(shape, "maximum") + open_highs, default=math.inf)
    return (low, low in open_lows), (high, high in open_highs)


def values_of(shape: Shape, types: set[str]) -> list[Value] | None:
    """Returns what the `enum` keywords leave, or None if there is no such keyword."""
    enums, excluded = gather(shape, "enum"), gather(shape, "exclude")
    if not enums:
        return None
    return [
        value
        for value in min(enums, key=len)
        if value[0] in types
        and all(value in enum for enum in enums)
        and not any(value in values for values in excluded)
    ]


class Logic:
    """Resolves one schema's shapes. It counts its steps, since alternatives can multiply."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int, shape: Shape) -> None:
        """Counts work on a shape, and refuses the schema there if it has been too much."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            why = f"takes over {MAX_STEPS:,} steps to resolve; use fewer combined alternatives"
            raise refusal(shape[0].path if shape else "#", "schema", why, "too_large")

    def spend_on_matches(self, count: int, shape: Shape) -> None:
        self.spend(_MATCH_STEPS * count, shape)

    def alternatives(self, nodes: Shape) -> Iterator[Shape]:
        return self._choose(self.flatten(nodes), frozenset())

    def flatten(self, nodes: Shape, assume: bool = True) -> Shape:
        found: dict[Node, None] = {}
        stack = list(reversed(nodes))
        while stack:
            node = stack.pop()
            if node not in found and node.keywords:
                self.spend(1, (node,))
                found[node] = None
                stack += reversed(node.get("assumed") if assume else ())
                stack += reversed(node.get("allOf"))
        return tuple(found)

    def _choose(self, shape: Shape, done: frozenset[tuple[Node, str]]) -> Iterator[Shape]:
        if self._is_empty(shape, 1 if done else 0):
            return
        for node in shape:
            for keyword in ("anyOf", "oneOf"):
                if keyword in node.keywords and (node, keyword) not in done:
                    for branch in self._branches(node, keyword):
                        chosen = self.flatten((*shape, branch))
                        yield from self._choose(chosen, done | {(node, keyword)})
                    return
        # Negations come last: by now the shape often rules the negated schemas out already.
        for node in shape:
            for other in node.get("not"):
                if (other, "not") not in done:
                    if not self._are_disjoint(shape, (other,), _PROOF_DEPTH):
                        misses = self._miss(shape, other, done | {(other, "not")})
                        yield from islice(misses, _MAX_WAYS_TO_MISS)
                        return
                    done |= {(other, "not")}
        yield shape

    def _miss(
        self, shape: Shape, other: Node, done: frozenset[tuple[Node, str]]
    ) -> Iterator[Shape]:
        for way in _ways_to_miss(other, names(shape, "properties")):
            yield from self._choose(self.flatten((*shape, way)), done)

    def _branches(self, node: Node, keyword: str) -> Iterator[Node]:
        branches: list[Node] = node.get(keyword)
        if keyword == "anyOf" or self._are_tagged(branches):
            yield from branches
            return
        for index, branch in enumerate(branches):
            self.spend(len(branches), (node,))
            others = branches[:index] + branches[index + 1 :]
            yield Node(node.path, {"allOf": [branch], "not": others})

    def _are_tagged(self, branches: list[Node]) -> bool:
        """Whether constants tell the branches apart, which spares comparing every pair."""
        shapes = [self.flatten((branch,), assume=False) for branch in branches]
        if all(gather(shape, "enum") for shape in shapes):
            return _are_distinct(shapes)
        if any(types_of(shape) != {"object"} for shape in shapes):
            return False
        return any(
            all(name in names(shape, "required") for shape in shapes)
            and _are_distinct([self.flatten(_member(shape, name), False) for shape in shapes])
            for name in names(shapes[0], "required")
        )

    def _is_empty(self, shape: Shape, depth: int) -> bool:
        """Whether it can prove that no value meets the shape, without `assumed`."""
        if not shape:
            return False
        self.spend(len(shape), shape)
        types = types_of(shape)
        values = values_of(shape, types)
        if values is not None:
            self.spend(min(map(len, gather(shape, "enum"))) // 8, shape)
            return not values
        if types == {"object"} and depth:
            return any(
                self._is_empty(self.flatten(_member(shape, name), assume=False), depth - 1)
                for name in names(shape, "required")
            )
        return not types

    def _are_disjoint(self, shape: Shape, others: Shape, depth: int) -> bool:
        others = self.flatten(others, assume=False)
        if self._is_empty(shape + others, depth):
            return True
        return depth > 0 and any(
            all(self._are_disjoint(shape, (branch,), depth - 1) for branch in branches)
            for branches in gather(others, "anyOf") + gather(others, "oneOf")
        )


def _are_distinct(shapes: list[Shape]) -> bool:
    if not all(gather(shape, "enum") for shape in shapes):
        return False
    values = [value for shape in shapes for value in gather(shape, "enum")[0]]
    return len(set(values)) == len(values)


def _member(shape: Shape, name: str) -> Shape:
    """Finds the schemas that surely apply to a property; patterns may add more."""
    return tuple(
        node.get("properties", {}).get(name)
        or (
            ANYTHING
            if node.get("patternProperties")
            else node.get("additionalProperties", ANYTHING)
        )
        for node in shape
    )


def _ways_to_miss(node: Node, listed: list[str]) -> Iterator[Node]:
    """Yields schemas whose every value fails `node`. `listed` are property names worth trying."""
    new = node.derive
    for name in node.get("required"):
        yield new(type={"object"}, properties={name: NOTHING})
    for name in dict.fromkeys([*node.get("properties"), *listed]):
        (member,) = _member((node,), name)
        if member.keywords:
            yield new(type={"object"}, required=[name], properties={name: member.negation()})
    if "type" in node.keywords:
        yield new(type=TYPES - node.get("type"))
    if "enum" in node.keywords:
        yield new(exclude=node.get("enum"))
    for bound, opposite in _OPPOSITES.items():
        if bound in node.keywords:
            yield new(type=NUMBERS, **{opposite: node.get(bound)})
    for kind, size in _SIZES.items():
        if node.get(f"min{size}"):
            yield new(type={kind}, **{f"max{size}": node.get(f"min{size}") - 1})
        if f"max{size}" in node.keywords:
            yield new(type={kind}, **{f"min{size}": node.get(f"max{size}") + 1})
    for index, item in enumerate([*node.get("prefixItems"), *gather((node,), "items")]):
        items = [*[ANYTHING] * index, item.negation()]
        yield new(type={"array"}, minItems=index + 1, prefixItems=items)
    yield from (part.negation() for part in node.get("allOf"))
    yield from node.get("not")
    for branches in gather((node,), "anyOf") + gather((node,), "oneOf"):
        yield Node(node.path, {"not": branches})
