"""Resolves `allOf`, `anyOf`, `oneOf` and `not` into alternatives that hold only plain keywords.

An alternative may be left out, which narrows the schema. None is added that admits a wrong value.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, combinations, islice

from specfleet_common.grammar.schema.bounds import types_of, values_of
from specfleet_common.grammar.schema.evaluated import is_watched
from specfleet_common.grammar.schema.misses import extra_ways_to_miss, sure_member, ways_to_miss
from specfleet_common.grammar.schema.node import NOT_NULL, NULL, Node, Shape, gather, names, refusal
from specfleet_common.grammar.schema.tags import find_tag

MAX_STEPS = 1_000_000
_MATCH_STEPS = 20  # what trying one pattern costs
# The ways to miss several schemas multiply, and a few of them leave the model choice enough.
_MAX_WAYS_TO_MISS = 32
_PROOF_DEPTH = 3
_MAX_JOINT_BRANCHES = 32
_SHAPE_COST = 16  # of an extra alternative, besides its members

_Done = frozenset[tuple[Node, str]]


class Logic:
    """Resolves one schema's shapes. It counts its steps, since alternatives can multiply.

    `room` is for extras: alternatives that allow more values, but that a schema can be served
    without. It is counted in the items and properties that they add to the grammar.
    """

    def __init__(self, room: int = 0) -> None:
        self.room = room
        self._steps = 0
        self._unions: dict[Shape, Node] = {}
        self._impossible: dict[Shape, bool] = {}

    def affords(self, cost: int) -> bool:
        """Takes the room for an extra, if there is enough."""
        if cost > self.room:
            return False
        self.room -= cost
        return True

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

    def any_of(self, nodes: Shape) -> Node:
        """Returns their union: always the same node, so that a recursion through it ends."""
        if len(nodes) == 1:
            return nodes[0]
        return self._unions.setdefault(nodes, nodes[0].derive(anyOf=list(nodes)))

    def is_impossible(self, nodes: Shape) -> bool:
        """Whether it is plain that no value meets all the nodes."""
        if nodes not in self._impossible:
            self._impossible[nodes] = self._is_empty(self.flatten(nodes), 1)
        return self._impossible[nodes]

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

    def _choose(self, shape: Shape, done: _Done) -> Iterator[Shape]:
        if self._is_empty(shape, 1 if done else 0):
            return
        for node in shape:
            for keyword, choose in (("anyOf", self._any_branch), ("oneOf", self._one_branch)):
                if keyword in node.keywords and (node, keyword) not in done:
                    yield from choose(shape, node, done | {(node, keyword)})
                    return
        # Negations come last: by now the shape often rules the negated schemas out already.
        for node in shape:
            for other in node.get("not"):
                if (other, "not") in done:
                    continue
                if types_of(shape) == {"object", "null"}:  # a null hides that two objects differ
                    yield from self._each(shape, (NOT_NULL, NULL), done)
                    return
                done |= {(other, "not")}
                if not self._are_disjoint(shape, (other,), _PROOF_DEPTH):
                    yield from islice(self._miss(shape, other, done), _MAX_WAYS_TO_MISS)
                    return
        yield shape

    def _each(self, shape: Shape, branches: Iterable[Node], done: _Done) -> Iterator[Shape]:
        for branch in branches:
            yield from self._choose(self.flatten((*shape, branch)), done)

    def _extras(self, shape: Shape, branches: Iterable[Node], done: _Done) -> Iterator[Shape]:
        for branch in branches:
            if not self.affords(1):
                return
            for found in self._each(shape, [branch], done):
                size = len(names(found, "properties")) + len(names(found, "prefixItems"))
                if not self.affords(_SHAPE_COST + size):
                    return
                yield found

    def _miss(self, shape: Shape, other: Node, done: _Done) -> Iterator[Shape]:
        listed = names(shape, "properties")
        yield from self._each(shape, ways_to_miss(other, listed), done)
        yield from self._extras(shape, extra_ways_to_miss(other, listed), done)

    def _any_branch(self, shape: Shape, node: Node, done: _Done) -> Iterator[Shape]:
        yield from self._each(shape, node.get("anyOf"), done)
        if self.room and is_watched(node, shape):
            yield from self._extras(shape, _joint_branches(node), done)

    def _one_branch(self, shape: Shape, node: Node, done: _Done) -> Iterator[Shape]:
        tag = find_tag(node, lambda nodes: self.flatten(nodes, assume=False))
        if not tag:
            yield from self._each(shape, self._sole_branches(node), done)
            return
        yield from self._each((*shape, *tag.guard), node.get("oneOf"), done)
        if tag.guard and sum(map(self._takes_null, node.get("oneOf"))) == 1:
            yield from self._each((*shape, NULL), self._sole_branches(node), done)
        if tag.null_tagged:
            yield from self._extras((*shape, tag.null_tagged), self._sole_branches(node), done)

    def _takes_null(self, node: Node) -> bool:
        return any(self.alternatives((node, NULL)))

    def _sole_branches(self, node: Node) -> Iterator[Node]:
        branches: list[Node] = node.get("oneOf")
        for index, branch in enumerate(branches):
            self.spend(len(branches), (node,))
            others = branches[:index] + branches[index + 1 :]
            yield Node(node.path, {"allOf": [branch], "not": others})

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
                self._is_empty(self.flatten(sure_member(shape, name), assume=False), depth - 1)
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


def _joint_branches(node: Node) -> Iterator[Node]:
    """Yields the ways to meet several branches of an `anyOf`, which evaluate more than one does."""
    branches = node.get("anyOf")
    groups = chain.from_iterable(combinations(branches, n) for n in range(2, len(branches) + 1))
    return (node.derive(allOf=list(group)) for group in islice(groups, _MAX_JOINT_BRANCHES))
