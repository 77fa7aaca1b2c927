"""Finds constants that tell the branches of a `oneOf` apart, which spares comparing every pair."""

from collections.abc import Callable
from dataclasses import dataclass

from specfleet_common.grammar.schema.bounds import types_of
from specfleet_common.grammar.schema.misses import sure_member
from specfleet_common.grammar.schema.node import NOT_NULL, NULL, Node, Shape, gather, names

Flatten = Callable[[Shape], Shape]


@dataclass(frozen=True)
class Tag:
    """Says that a value which meets `guard` meets one branch at most.

    Nullable branches can share null, or objects whose tag is null. Those are left outside it.
    """

    guard: Shape = ()
    null_tagged: Node | None = None


def find_tag(node: Node, flatten: Flatten) -> Tag | None:
    """Looks for constants in a node's branches: their own, or those of a required property."""
    shapes = [flatten((branch,)) for branch in node.get("oneOf")]
    if _are_distinct(shapes):
        return Tag()
    are_objects = all(types_of(shape) == {"object"} for shape in shapes)
    shapes = [_unless_null(shape, flatten) for shape in shapes]
    if _are_distinct(shapes, but_for_null=True):
        return Tag((NOT_NULL,))
    if any(types_of(shape) - {"null"} != {"object"} for shape in shapes):
        return None
    found = None
    for name in names(shapes[0], "required"):
        if not all(name in names(shape, "required") for shape in shapes):
            continue
        members = [flatten(sure_member(shape, name)) for shape in shapes]
        if _are_distinct(members):
            return Tag(() if are_objects else (NOT_NULL,))
        if _are_distinct([_unless_null(member, flatten) for member in members], but_for_null=True):
            guard, null_tagged = (
                node.derive(type={"object"}, properties={name: tag}) for tag in (NOT_NULL, NULL)
            )
            found = Tag((guard,), null_tagged)
    return found


def _unless_null(shape: Shape, flatten: Flatten) -> Shape:
    """Adds the nodes that `nullable` excuses only null from."""
    while hidden := [node for node in gather(shape, "unless_null") if node not in shape]:
        wider = flatten((*shape, *hidden))
        if len(wider) == len(shape):  # they have no keywords
            break
        shape = wider
    return shape


def _are_distinct(shapes: list[Shape], but_for_null: bool = False) -> bool:
    if not all(gather(shape, "enum") for shape in shapes):
        return False
    values = [value for shape in shapes for value in gather(shape, "enum")[0]]
    values = [value for value in values if not (but_for_null and value[0] == "null")]
    return len(set(values)) == len(values)
