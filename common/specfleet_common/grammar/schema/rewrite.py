"""Rewrites a JSON schema into one that llguidance compiles and that admits no new value."""

from dataclasses import dataclass, field
from typing import Any

from specfleet_common.errors import RequestError
from specfleet_common.grammar.limits import check_depth, productive
from specfleet_common.grammar.schema.arrays import lay_out_arrays, unique_arrays
from specfleet_common.grammar.schema.bounds import size_range, types_of, values_of
from specfleet_common.grammar.schema.logic import Logic
from specfleet_common.grammar.schema.node import NUMBERS, WORDS, Node, Shape, gather, names, refusal
from specfleet_common.grammar.schema.objects import ObjectLayout, lay_out
from specfleet_common.grammar.schema.reader import read_schema
from specfleet_common.grammar.schema.regex import are_disjoint, problem
from specfleet_common.grammar.schema.scalars import (
    Json,
    allows,
    fraction_gaps,
    fractions,
    numbers,
    path_of,
    sizes,
    strings,
)

MAX_RULES = 20_000
MAX_PROPERTIES = 5_000  # in one object; llguidance recurses once for each
_ROOM_FOR_EXTRAS = 8_192
_GAP_COST = 16
_OWN_KEYWORDS = {"allOf", "assumed", "beside", "closed", "evaluates", "unless_null"}
_DECIMAL = "^(?!^[-+.]*$)[+-]?0*(?:"


@dataclass(eq=False)
class _Option:
    """One alternative of a rule. Its schema holds a `_Rule` in place of each subschema."""

    schema: Json
    needs: list["_Rule"] = field(default_factory=list)
    is_sliver: bool = False  # too small a part of what was asked for to be served alone
    fault: RequestError | None = None  # refuses the schema, if a value can get to this option


@dataclass(eq=False)
class _Rule:
    """The alternatives for a value that some nodes apply to. It becomes one of the `$defs`."""

    nodes: Shape
    name: str
    options: list[_Option] = field(default_factory=list)


def rewrite_schema(schema: Any) -> Json:
    """Rewrites a schema with the extras that `Logic` has room for, or without if they fail it."""
    root = read_schema(schema)
    logic = Logic(_ROOM_FOR_EXTRAS)
    try:
        rewritten = _Rewriter(logic).rewrite(root)
        if logic.room == _ROOM_FOR_EXTRAS or not problem(rewritten):
            return rewritten
    except RequestError:
        if logic.room == _ROOM_FOR_EXTRAS:
            raise
    return _Rewriter(Logic()).rewrite(root)


class _Rewriter:
    """Turns one schema's nodes into rules."""

    def __init__(self, logic: Logic) -> None:
        self._logic = logic
        self._rules: dict[frozenset[Node], _Rule] = {}
        self._queue: list[_Rule] = []

    def rewrite(self, node: Node) -> Json:
        root = self._rule((node,))
        for rule in self._queue:  # grows as it goes
            if rule.nodes:
                shapes = self._logic.alternatives(rule.nodes)
                rule.options = [option for shape in shapes for option in self._options(shape)]
                if all(option.is_sliver for option in rule.options):
                    rule.options = []
            else:
                rule.options = [_Option({})]
        live = productive((rule, option.needs) for rule in self._queue for option in rule.options)
        if root not in live:
            raise self._explain(root, live)
        return _write(root, live)

    def _rule(self, nodes: Shape) -> _Rule:
        """Returns the nodes' rule. Equal sets share one, which is what ends a recursive schema."""
        nodes = tuple(dict.fromkeys(map(_target, nodes)))
        nodes = tuple(node for node in nodes if node.keywords)
        self._logic.spend(1 + len(nodes), nodes)
        key = frozenset(nodes)
        if key not in self._rules:
            if len(self._rules) == MAX_RULES:
                raise refusal("#", "schema", f"has over {MAX_RULES:,} parts", "too_large")
            self._rules[key] = _Rule(nodes, str(len(self._rules)))
            self._queue.append(self._rules[key])
        return self._rules[key]

    def _options(self, shape: Shape) -> list[_Option]:
        types = types_of(shape)
        values = values_of(shape, types)
        patterns = len(gather(shape, "pattern")) + len(names(shape, "exclude"))
        self._logic.spend_on_matches(patterns * len(values or [None]), shape)
        if values is not None:
            constants = [value[1] for value in values if allows(shape, value)]
            return [_Option({"enum": constants})] if constants else []
        excluded = set(names(shape, "exclude"))
        constants = [word[1] for word in WORDS if word[0] in types and word not in excluded]
        schemas = [{"enum": constants}] if constants else []
        if "string" in types and not _is_bounded_decimal(shape):
            schemas += strings(shape)
        if "integer" in types:
            schemas += numbers(shape, whole=not types >= NUMBERS)
        options = [_Option(schema) for schema in schemas]
        if types & NUMBERS == {"number"}:
            gaps, are_all = fraction_gaps(shape)
            if self._logic.affords(_GAP_COST * len(gaps)):
                options += [_Option(part, is_sliver=not are_all) for part in fractions(shape, gaps)]
        if "array" in types:
            options += self._arrays(shape)
        if "object" in types:
            options += self._objects(shape)
        self._logic.spend(10 * len(options), shape)
        return options

    def _objects(self, shape: Shape) -> list[_Option]:
        options = []
        for layout in lay_out(shape, self._logic):
            if len(layout.members) > MAX_PROPERTIES:
                why = f"lists over {MAX_PROPERTIES:,} names"
                raise refusal(shape[0].path, "properties", why, "too_large")
            members = {name: self._rule(nodes) for name, nodes in layout.members.items()}
            schema: Json = {"type": "object", "properties": members, "required": layout.required}
            if layout.patterns:
                schema["patternProperties"] = {p: self._rule(n) for p, n in layout.patterns.items()}
            schema["additionalProperties"] = self._rule(layout.others)
            needs = [members[name] for name in layout.required]
            if layout.sizes.get("minProperties"):
                needs += schema.get("patternProperties", {}).values() or [self._rule(layout.others)]
            options.append(_Option(schema | layout.sizes, needs, fault=_overlap(layout, shape)))
        return options

    def _arrays(self, shape: Shape) -> list[_Option]:
        layouts = list(lay_out_arrays(shape, self._logic))
        if any(gather(shape, "uniqueItems")) and size_range(shape, "Items")[1] > 1:
            lists = unique_arrays(shape, layouts, self._logic)
            return [_Option({"const": items}) for items in lists]
        options = []
        for layout in layouts:
            *prefix, rest = map(self._rule, (*layout.prefix, layout.rest))
            schema = {"type": "array", "prefixItems": prefix, "items": rest}
            counts = sizes((*shape, shape[0].derive(minItems=layout.min_items)), "Items")
            options.append(_Option(schema | counts, [*prefix, rest][: layout.min_items]))
        return options

    def _explain(self, rule: _Rule, live: set[_Rule]) -> Exception:
        """Follows what a rule needs down to the place that no value can meet."""
        seen = set()
        while rule.options and rule not in seen:
            seen.add(rule)
            needed = next(need for need in rule.options[0].needs if need not in live)
            if not needed.options and all(node.path == "#" for node in needed.nodes):
                return refusal(rule.nodes[0].path, "required", "asks for what the schema forbids")
            rule = needed
        path = rule.nodes[0].path
        if rule.options:
            return refusal(path, "$ref", "is unsatisfiable: its recursion has no way to end")
        shape = self._logic.flatten(rule.nodes)
        for keyword in ("oneOf", "not"):
            if gather(shape, keyword):
                why = "leaves no value that can be shown to meet it"
                return refusal(path_of(shape, keyword), keyword, why)
        keywords = {keyword for node in shape for keyword in node.keywords}
        if keywords == {"type"} and not all(gather(shape, "type")):
            return refusal(path, "false", "is unsatisfiable")
        shown = ", ".join(sorted(keywords - _OWN_KEYWORDS))
        return refusal(path, "schema", f"is unsatisfiable: no value meets {shown or 'it'}")


def _target(node: Node) -> Node:
    while len(node.keywords) == 1 and len(node.get("allOf")) == 1:
        node = node.get("allOf")[0]
    return node


def _overlap(layout: ObjectLayout, shape: Shape) -> RequestError | None:
    if len(layout.patterns) < 2 or are_disjoint(tuple(layout.patterns)):
        return None
    keyword = "patternProperties" if names(shape, "patternProperties") else "propertyNames"
    why = "has patterns that one name may match together, which is not supported"
    return refusal(path_of(shape, keyword), keyword, why)


def _is_bounded_decimal(shape: Shape) -> bool:
    """Whether it is pydantic's Decimal as a string, which needs inner look-aheads.

    pydantic offers it as a number too.
    """
    return len(shape) > 1 and any(
        node.get("pattern", "").startswith(_DECIMAL)
        and any(
            node in branches and any(branch.get("type") == NUMBERS for branch in branches)
            for branches in gather(shape, "anyOf")
        )
        for node in shape
    )


def _write(root: _Rule, live: set[_Rule]) -> Json:
    queue = [root]
    uses: dict[str, set[str]] = {root.name: set()}

    def body(rule: _Rule) -> Json:
        options = [option for option in rule.options if live.issuperset(option.needs)]
        for option in options:
            if option.fault:
                raise option.fault
        schemas = [plain(option.schema, rule.name) for option in options]
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

    def plain(value: Any, user: str) -> Any:
        if isinstance(value, dict):
            return {key: plain(item, user) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item, user) for item in value]
        if not isinstance(value, _Rule):
            return value
        if value not in live or not value.nodes:
            return value in live
        uses[user].add(value.name)
        if value.name not in uses:
            uses[value.name] = set()
            queue.append(value)
        return {"$ref": f"#/$defs/{value.name}"}

    definitions = {rule.name: body(rule) for rule in queue}
    check_depth(uses)
    return {"$ref": f"#/$defs/{root.name}", "$defs": definitions}
