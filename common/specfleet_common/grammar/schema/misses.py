"""Lists the ways to fail a schema, each as a schema of its own, for `not`, `oneOf` and `if`."""

from collections.abc import Iterator

from specfleet_common.grammar.schema.evaluated import left_to
from specfleet_common.grammar.schema.node import (
    ANYTHING,
    NOTHING,
    NUMBERS,
    SIZES,
    TYPES,
    Node,
    Shape,
    gather,
    names,
)

_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {opposite: bound for bound, opposite in _OPPOSITES.items()}


def sure_member(shape: Shape, name: str) -> Shape:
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


def ways_to_miss(node: Node, listed: list[str]) -> Iterator[Node]:
    """Yields schemas whose every value fails `node`. `listed` are property names worth trying."""
    new = node.derive
    for name in node.get("required"):
        yield new(type={"object"}, properties={name: NOTHING})
    for name in dict.fromkeys([*node.get("properties"), *listed]):
        (member,) = sure_member((node,), name)
        if member.keywords:
            yield _wrong_property(node, name, member)
    if "type" in node.keywords:
        yield new(type=TYPES - node.get("type"))
    if "enum" in node.keywords:
        yield new(exclude=node.get("enum"))
    for bound, opposite in _OPPOSITES.items():
        if bound in node.keywords:
            yield new(type=NUMBERS, **{opposite: node.get(bound)})
    for kind, size in SIZES.items():
        if node.get(f"min{size}"):
            yield new(type={kind}, **{f"max{size}": node.get(f"min{size}") - 1})
        if f"max{size}" in node.keywords:
            yield new(type={kind}, **{f"min{size}": node.get(f"max{size}") + 1})
    for index, item in enumerate([*node.get("prefixItems"), *gather((node,), "items")]):
        yield _wrong_item(node, index, item)
    yield from (part.negation() for part in node.get("allOf"))
    yield from node.get("not")
    for branches in gather((node,), "anyOf") + gather((node,), "oneOf"):
        yield Node(node.path, {"not": branches})


def extra_ways_to_miss(node: Node, listed: list[str]) -> Iterator[Node]:
    """Yields the costlier ways: by the count of `contains`, or by something left unevaluated."""
    if "contains" in node.keywords:
        array = {"type": {"array"}, "contains": node.get("contains")}
        if least := node.get("minContains", 1):
            yield node.derive(**array, minContains=0, maxContains=least - 1)
        if "maxContains" in node.keywords:
            yield node.derive(**array, minContains=node.get("maxContains") + 1)
    if "unevaluatedItems" in node.keywords:
        use = left_to(node, "unevaluatedItems")
        if use and use.schema.keywords and not gather(use.evaluators, "contains"):
            index = max(map(len, gather(use.evaluators, "prefixItems")), default=0)
            yield _wrong_item(node, index, use.schema)
    if "unevaluatedProperties" in node.keywords:
        use = left_to(node, "unevaluatedProperties")
        if use and use.schema.keywords and not names(use.evaluators, "patternProperties"):
            known = dict.fromkeys(names(use.evaluators, "properties"), NOTHING)
            yield from (_wrong_property(node, n, use.schema) for n in listed if n not in known)
            if not listed:
                strangers = {"properties": known, "additionalProperties": use.schema.negation()}
                yield node.derive(type={"object"}, minProperties=1, **strangers)


def _wrong_property(node: Node, name: str, schema: Node) -> Node:
    return node.derive(type={"object"}, required=[name], properties={name: schema.negation()})


def _wrong_item(node: Node, index: int, schema: Node) -> Node:
    items = [*[ANYTHING] * index, schema.negation()]
    return node.derive(type={"array"}, minItems=index + 1, prefixItems=items)
