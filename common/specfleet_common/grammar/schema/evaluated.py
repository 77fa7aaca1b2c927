"""Works out where `unevaluatedItems` and `unevaluatedProperties` apply.

They apply to what no other keyword has looked at, in their schema or in a subschema that the same
value meets. Counting too few such subschemas only narrows; counting one too many is unsound.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from specfleet_common.grammar.schema.node import Node, Shape, gather

_FOR_THE_REST = {"unevaluatedItems": "items", "unevaluatedProperties": "additionalProperties"}


@dataclass(frozen=True)
class Unevaluated:
    """One such keyword: its schema, and the nodes whose keywords exempt a member from it."""

    schema: Node
    evaluators: Shape


def unevaluated(shape: Shape, keyword: str) -> Iterator[Unevaluated]:
    """Yields the uses of a keyword that a value of this shape may leave something to."""
    for node in shape:
        if keyword in node.keywords and (found := left_to(node, keyword, shape)):
            yield found


def left_to(node: Node, keyword: str, met: Shape | None = None) -> Unevaluated | None:
    """Gives a node's use of the keyword, or None if everything is evaluated before it.

    `met` holds the nodes that the value is known to meet. Without it, all that it might meet count.
    """
    found = evaluators(node, met)
    inner = tuple(part for part in found if part is not node)
    if gather(found, _FOR_THE_REST[keyword]) or gather(inner, keyword):
        return None
    return Unevaluated(node.get(keyword), found)


def evaluators(node: Node, met: Shape | None) -> Shape:
    """Finds the node and those of the author's that apply under it to the same value."""
    allowed = None if met is None else set(met)
    parts = [node, *node.get("beside")]
    seen = set(parts)
    for part in parts:  # grows as it goes
        for child in (*part.get("allOf"), *part.get("anyOf"), *part.get("oneOf")):
            if child not in seen and (allowed is None or child in allowed):
                seen.add(child)
                parts.append(child)
    return tuple(part for part in parts if part.is_written)


def is_watched(node: Node, shape: Shape) -> bool:
    """Whether what a node's branches evaluate matters to an unevaluated keyword of the shape."""
    return any(
        node in use.evaluators for keyword in _FOR_THE_REST for use in unevaluated(shape, keyword)
    )
