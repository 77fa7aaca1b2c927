"""Decides which properties an object may have, and which schemas apply to each."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, islice

from specfleet_common.grammar.schema import regex
from specfleet_common.grammar.schema.bounds import size_range, types_of, values_of
from specfleet_common.grammar.schema.evaluated import Unevaluated, unevaluated
from specfleet_common.grammar.schema.formats import FORMAT_PATTERNS, FORMATS
from specfleet_common.grammar.schema.logic import Logic
from specfleet_common.grammar.schema.node import NOTHING, Node, Shape, gather, names, refusal
from specfleet_common.grammar.schema.scalars import allows, path_of, patterns_of, sizes

_MAX_SELECTIONS = 32
_UUID = f"^{FORMAT_PATTERNS['uuid']}$"


@dataclass(frozen=True)
class ObjectLayout:
    """The properties that an object may have, and the schemas that apply to each."""

    members: dict[str, Shape]
    required: list[str]
    patterns: dict[str, Shape]
    others: Shape
    sizes: dict[str, int] = field(default_factory=dict)


def lay_out(shape: Shape, logic: Logic) -> Iterator[ObjectLayout]:
    """Yields the layouts of a shape's objects: several if it limits the number of properties."""
    required = names(shape, "required")
    listed = list(dict.fromkeys([*_listed(shape), *required]))
    logic.spend(len(listed) * len(shape), shape)
    uses = list(unevaluated(shape, "unevaluatedProperties"))
    others = (*gather(shape, "additionalProperties"), *(use.schema for use in uses))
    patterns = _patterns(shape, uses)
    is_closed = gather(shape, "closed") and not others
    if is_closed and size_range(shape, "Properties")[0] <= len(listed):
        others = (NOTHING,)
    members = {name: _member(shape, uses, name, logic) for name in listed}
    layout = ObjectLayout(members, required, patterns, others)
    if gather(shape, "propertyNames"):
        layout = _named(layout, shape, uses, logic)
    return _counted(layout, shape)


def _listed(shape: Shape) -> list[str]:
    """Lists the names, the author's first, so that a negation or dependency cannot reorder them."""
    written = tuple(node for node in shape if node.get("closed"))
    return names(written + shape, "properties")


def _key_pattern(node: Node, pattern: str) -> str:
    first, *more = regex.rewrite(pattern, node.path, "patternProperties")
    if more:
        raise refusal(node.path, "patternProperties", "has a look-ahead, which names cannot use")
    return first


def _matching(node: Node, name: str, logic: Logic) -> list[Node]:
    found = [node.get("properties")[name]] if name in node.get("properties") else []
    for pattern, member in node.get("patternProperties", {}).items():
        logic.spend_on_matches(1, (node,))
        if regex.matches(_key_pattern(node, pattern), name):
            found.append(member)
    return found


def _member(shape: Shape, uses: list[Unevaluated], name: str, logic: Logic) -> Shape:
    found: list[Node] = []
    for node in shape:
        found += _matching(node, name, logic) or gather((node,), "additionalProperties")
    for use in uses:
        if not any(_matching(node, name, logic) for node in use.evaluators):
            found.append(use.schema)
    return tuple(found)


def _patterns(shape: Shape, uses: list[Unevaluated]) -> dict[str, Shape]:
    found: dict[str, Shape] = {}
    for node in shape:
        for pattern, member in node.get("patternProperties", {}).items():
            # A name may or may not match another node's patterns, so it obeys that node's rest too.
            rest = tuple(n for n in shape if pattern not in n.get("patternProperties"))
            also = gather(rest, "additionalProperties")
            for use in uses:
                if pattern not in names(use.evaluators, "patternProperties"):
                    also.append(use.schema)
            key = _key_pattern(node, pattern)
            found[key] = (*found.get(key, ()), member, *also)
    return found


def _named(
    layout: ObjectLayout, shape: Shape, uses: list[Unevaluated], logic: Logic
) -> ObjectLayout:
    """Applies `propertyNames`: an enum lists the properties, and a pattern replaces the rest."""
    path = path_of(shape, "propertyNames")
    strings = Node(path, {"type": {"string"}})
    rule = (*gather(shape, "propertyNames"), strings)
    options = [(option, values_of(option, types_of(option))) for option in logic.alternatives(rule)]
    members = dict(layout.members)
    patterns = {}
    for option, values in options:
        if values is not None:
            fresh = [str(name) for _, name in values if name not in members]
            if NOTHING not in layout.others:
                members |= {name: _member(shape, uses, name, logic) for name in fresh}
            continue
        formats = FORMATS.keys() & gather(option, "format")
        found = patterns_of(option) + [_UUID] * ("uuid" in formats)
        if length := sizes(option, "Length"):
            found.append(regex.of_length(length.get("minLength", 0), length.get("maxLength")))
        if not found and not formats:
            return layout
        if len(found) > 1 or formats - {"uuid"} or layout.patterns:
            why = "is supported with one of enum, pattern, a length or the uuid format"
            raise refusal(path, "propertyNames", f"{why}, and without patternProperties")
        patterns[found[0]] = layout.others
    for name in members:
        logic.spend(len(options), (strings,))
        value = "string", name
        if not any(
            allows(option, value)
            and (values is None or all(value in enum for enum in gather(option, "enum")))
            for option, values in options
        ):
            members[name] = (NOTHING,)
    return ObjectLayout(members, layout.required, patterns, (NOTHING,))


def _counted(layout: ObjectLayout, shape: Shape) -> Iterator[ObjectLayout]:
    """Applies min- and maxProperties by choosing among the optional properties.

    llguidance would count only the unlisted ones, and a repeated name twice.
    """
    low, high = size_range(shape, "Properties")
    optional = [name for name in layout.members if name not in layout.required]
    optional = [name for name in optional if all(map(_may_hold, layout.members[name]))]
    is_open = bool(layout.patterns) or all(map(_may_hold, layout.others))
    missing, room = max(low - len(layout.required), 0), high - len(layout.required)
    if room < missing:
        return
    if not missing and "maxProperties" not in sizes(shape, "Properties"):
        yield layout
    elif is_open and room and not optional:
        if missing > 1:
            why = "needs two or more unlisted properties, and a grammar cannot keep names distinct"
            raise refusal(path_of(shape, "minProperties"), "minProperties", why)
        members = {n: s if n in layout.required else (NOTHING,) for n, s in layout.members.items()}
        counts = sizes(shape, "Properties")
        if not missing:
            counts.pop("minProperties", None)
        yield replace(layout, members=members, sizes=counts)
    elif room >= len(optional):
        if is_open and "maxProperties" in sizes(shape, "Properties"):
            layout = replace(layout, patterns={}, others=(NOTHING,))
        for chosen in islice(combinations(optional, missing), _MAX_SELECTIONS):
            yield replace(layout, required=[*layout.required, *chosen])
    else:
        selections = (
            (kept, chosen)
            for kept in combinations(optional, room)
            for chosen in combinations(kept, missing)
        )
        for kept, chosen in islice(selections, _MAX_SELECTIONS):
            members = {n: s for n, s in layout.members.items() if n in layout.required or n in kept}
            yield ObjectLayout(members, [*layout.required, *chosen], {}, (NOTHING,))


def _may_hold(node: Node) -> bool:
    return bool(node.get("type", True))
