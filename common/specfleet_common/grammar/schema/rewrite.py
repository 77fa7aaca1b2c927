"""Rewrites a JSON schema into one that llguidance compiles and that admits no new value."""

from dataclasses import dataclass, field
from itertools import combinations, permutations
from typing import Any

from specfleet_common.grammar.limits import check_depth, productive
from specfleet_common.grammar.schema.logic import Logic, size_range, types_of, values_of
from specfleet_common.grammar.schema.node import NUMBERS, Node, Shape, Value, gather, names, refusal
from specfleet_common.grammar.schema.objects import lay_out
from specfleet_common.grammar.schema.reader import read_schema
from specfleet_common.grammar.schema.scalars import Json, allows, numbers, path_of, sizes, strings

MAX_RULES = 20_000
MAX_PROPERTIES = 5_000  # in one object; llguidance recurses once for each
_MAX_ANY_ORDER = 5
_MAX_UNIQUE = 10
_DECIMAL = "^(?!^[-+.]*$)[+-]?0*(?:"


@dataclass(eq=False)
class _Option:
    """One alternative of a rule. Its schema holds a `_Rule` in place of each subschema."""

    schema: Json
    needs: list["_Rule"] = field(default_factory=list)


@dataclass(eq=False)
class _Rule:
    """The alternatives for a value that some nodes apply to. It becomes one of the `$defs`."""

    nodes: Shape
    name: str
    options: list[_Option] = field(default_factory=list)


def rewrite_schema(schema: Any) -> Json:
    return _Rewriter().rewrite(read_schema(schema))


class _Rewriter:
    """Turns one schema's nodes into rules."""

    def __init__(self) -> None:
        self._logic = Logic()
        self._rules: dict[frozenset[Node], _Rule] = {}
        self._queue: list[_Rule] = []

    def rewrite(self, node: Node) -> Json:
        root = self._rule((node,))
        for rule in self._queue:  # grows as it goes
            if rule.nodes:
                shapes = self._logic.alternatives(rule.nodes)
                rule.options = [option for shape in shapes for option in self._options(shape)]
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
        words: list[Value] = [("boolean", True), ("boolean", False), ("null", None)]
        constants = [word[1] for word in words if word[0] in types and word not in excluded]
        schemas = [{"enum": constants}] if constants else []
        if "string" in types and not _is_bounded_decimal(shape):
            schemas += strings(shape)
        if "integer" in types:  # llguidance cannot write only the numbers with a fraction
            schemas += numbers(shape, whole=not types >= NUMBERS)
        options = [_Option(schema) for schema in schemas]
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
            options.append(_Option(schema | layout.sizes, needs))
        return options

    def _arrays(self, shape: Shape) -> list[_Option]:
        if gather(shape, "maxContains") and gather(shape, "contains"):
            raise refusal(path_of(shape, "maxContains"), "maxContains", "is not supported")
        for node in shape:
            if "contains" in node.keywords:  # the items that it asks for come first
                count = sizes((node.derive(minItems=node.get("minContains", 1)),), "Items")
                first = [node.get("contains")] * count.get("minItems", 0)
                shape += (node.derive(prefixItems=first, **count),)
        length = max(map(len, gather(shape, "prefixItems")), default=0)
        *prefix, rest = (self._rule(_item(shape, index)) for index in range(length + 1))
        low, high = size_range(shape, "Items")
        if low > high:
            return []
        if any(gather(shape, "uniqueItems")) and high > 1:
            return self._unique_arrays(shape, prefix, rest)
        schema = {"type": "array", "prefixItems": prefix, "items": rest} | sizes(shape, "Items")
        return [_Option(schema, [*prefix, rest][:low])]

    def _unique_arrays(self, shape: Shape, prefix: list[_Rule], rest: _Rule) -> list[_Option]:
        """Writes out every allowed list, since a grammar cannot remember items."""
        values: dict[Value, None] = {}
        endless = bool(prefix)
        for item in self._logic.alternatives(rest.nodes):
            found = values_of(item, types_of(item))
            endless |= found is None
            values |= dict.fromkeys(value for value in found or () if allows(item, value))
        if endless or len(values) > _MAX_UNIQUE:
            why = f"is supported only for items from an enum of up to {_MAX_UNIQUE} values"
            raise refusal(path_of(shape, "uniqueItems"), "uniqueItems", why)
        low, high = size_range(shape, "Items")
        pick = permutations if len(values) <= _MAX_ANY_ORDER else combinations
        constants = [value[1] for value in values]
        counts = range(low, min(high, len(values)) + 1)
        return [_Option({"const": list(items)}) for n in counts for items in pick(constants, n)]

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
        shown = ", ".join(sorted(keywords - {"allOf", "assumed", "closed"}))
        return refusal(path, "schema", f"is unsatisfiable: no value meets {shown or 'it'}")


def _target(node: Node) -> Node:
    while len(node.keywords) == 1 and len(node.get("allOf")) == 1:
        node = node.get("allOf")[0]
    return node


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


def _item(shape: Shape, index: int) -> Shape:
    found = []
    for node in shape:
        if index < len(node.get("prefixItems")):
            found.append(node.get("prefixItems")[index])
        else:
            found += gather((node,), "items") or gather((node,), "unevaluatedItems")
    return tuple(found)


def _write(root: _Rule, live: set[_Rule]) -> Json:
    queue = [root]
    uses: dict[str, set[str]] = {root.name: set()}

    def body(rule: _Rule) -> Json:
        options = [option for option in rule.options if live.issuperset(option.needs)]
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
    check_depth(uses, {})
    return {"$ref": f"#/$defs/{root.name}", "$defs": definitions}
