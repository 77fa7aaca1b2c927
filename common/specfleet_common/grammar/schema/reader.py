"""Checks a JSON schema of any draft and reads it into nodes."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

from specfleet_common.errors import did_you_mean, quote
from specfleet_common.grammar.schema.drafts import draft_of, split_by_draft, with_null
from specfleet_common.grammar.schema.node import (
    ANYTHING,
    NOTHING,
    NUMBERS,
    TYPES,
    Node,
    refusal,
    step,
)
from specfleet_common.grammar.schema.references import REFERENCES, References, Scope

_MAX_REREAD = 20_000  # subschemas that dynamic anchors give another meaning
_COUNTS = {end + of for end in ("min", "max") for of in ("Length", "Items", "Properties")}
_COUNTS |= {"minContains", "maxContains"}
_STEPS = {"multipleOf", "divisibleBy"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", *_STEPS}
_SCHEMAS = {"items", "additionalProperties", "propertyNames", "contains"}
_SCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_FORBIDDEN: tuple[Any, ...] = (False, {"not": {}}, {"not": True})


def read_schema(schema: Any) -> Node:
    return _Reader(schema).read()


def _expect(holds: bool, node: Node, keyword: str, what: str, value: Any) -> None:
    if not holds:
        raise refusal(node.path, keyword, f"must be {what}, got {quote(value)}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _names(node: Node, keyword: str, value: Any) -> list[str]:
    holds = isinstance(value, list) and all(isinstance(name, str) for name in value)
    _expect(holds, node, keyword, "a list of strings", value)
    return list(value)


def _types(node: Node, value: Any) -> frozenset[str]:
    listed = _names(node, "type", [value] if isinstance(value, str) else value)
    for name in listed:
        if name not in TYPES:
            why = f"names the unknown type {quote(name)}{did_you_mean(name, sorted(TYPES))}"
            raise refusal(node.path, "type", why)
    return frozenset(listed) | (NUMBERS if "number" in listed else frozenset())


def _typed(value: str | float | None) -> tuple[str, str | float | None]:
    if value is None:
        return "null", None
    if isinstance(value, bool):
        return "boolean", value
    if isinstance(value, str):
        return "string", value
    return ("integer", int(value)) if value == int(value) else ("number", value)


def _one_of_values(node: Node, values: list[Any]) -> Node:
    """Makes a node for an `enum`. A list or object in it becomes the schema that only it meets."""
    scalars = [_typed(value) for value in values if not isinstance(value, list | dict)]
    options = [node.derive(enum=dict.fromkeys(scalars))]
    for value in values:
        if isinstance(value, list):
            items = [_one_of_values(node, [item]) for item in value]
            size = {"minItems": len(items), "maxItems": len(items)}
            options.append(node.derive(type={"array"}, prefixItems=items, **size))
        elif isinstance(value, dict):
            members = {name: _one_of_values(node, [item]) for name, item in value.items()}
            only = {"required": list(value), "maxProperties": len(value)}
            options.append(node.derive(type={"object"}, properties=members, **only))
    return options[0] if len(options) == 1 else node.derive(anyOf=options)


class _Reader:
    """Reads one schema document into nodes."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._draft = draft_of(root)
        self._references = References(root, self._draft)
        self._nodes: dict[tuple[int, Scope], Node] = {}
        self._schemas: set[int] = set()
        self._unread: list[tuple[Node, dict[str, Any], Scope]] = []

    def read(self) -> Node:
        root = self._node(self._root, "#", self._references.root_scope)
        for node, schema, scope in self._unread:  # grows as it goes, so chains need no recursion
            if schema.get("nullable") is True:
                self._fill_nullable(node, schema, scope)
            else:
                self._fill(node, schema, scope)
        self._check_no_loop()
        return root

    def _node(self, schema: Any, path: str, outer: Scope) -> Node:
        if isinstance(schema, bool):
            return ANYTHING if schema else Node(path, NOTHING.keywords)
        if not isinstance(schema, dict):
            why = f"must be an object or a boolean, got {quote(schema)}"
            raise refusal(path, "schema", why)
        scope = self._references.scope_of(schema, outer)
        key = id(schema), scope
        if key not in self._nodes:
            self._nodes[key] = node = Node(path, is_written=True)
            self._unread.append((node, schema, scope))
            self._schemas.add(id(schema))
            if len(self._nodes) - len(self._schemas) > _MAX_REREAD:
                why = f"has over {_MAX_REREAD:,} parts whose meaning depends on dynamic anchors"
                raise refusal("#", "schema", why, "too_large")
        return self._nodes[key]

    def _fill_nullable(self, node: Node, schema: dict[str, Any], scope: Scope) -> None:
        """Reads OpenAPI's `nullable`: null is allowed, whatever the keywords beside it say."""
        if widened := with_null(schema):
            self._fill(node, widened, scope)
            return
        rest = Node(node.path, is_written=True)
        self._fill(rest, schema, scope)
        node.keywords["allOf"] = [
            node.derive(anyOf=[rest, node.derive(type={"null"})], unless_null=rest)
        ]

    def _fill(self, node: Node, schema: dict[str, Any], scope: Scope) -> None:
        obeyed, ignored = split_by_draft(schema, self._draft)
        self._keywords(node, obeyed, scope)
        assumed = Node(node.path, is_written=True)
        self._keywords(assumed, ignored, scope)
        if assumed.keywords:
            assumed.keywords["beside"] = [node]
            node.keywords.setdefault("assumed", []).append(assumed)

    def _keywords(self, node: Node, schema: dict[str, Any], scope: Scope) -> None:
        also: list[Node] = []
        for keyword, value in schema.items():
            if keyword in REFERENCES:
                _expect(isinstance(value, str), node, keyword, "a string", value)
                also.append(self._node(*self._references.resolve(keyword, value, node.path, scope)))
            elif keyword in ("enum", "const"):
                values = [value] if keyword == "const" else value
                _expect(isinstance(values, list), node, keyword, "a list", value)
                also.append(_one_of_values(node, values))
            elif keyword == "if":
                test, then, otherwise = (
                    self._node(schema.get(part, True), step(node.path, part), scope)
                    for part in ("if", "then", "else")
                )
                cases = [test, then], [test.negation(), otherwise]
                also.append(node.derive(anyOf=[node.derive(allOf=case) for case in cases]))
            elif keyword in _DEPENDENCIES:
                _expect(isinstance(value, dict), node, keyword, "an object", value)
                also += [
                    self._dependency(node, keyword, name, value[name], scope) for name in value
                ]
            elif keyword in ("extends", "disallow") or (keyword == "type" and self._draft == 3):
                also.append(self._draft_3_union(node, keyword, value, scope))
            elif keyword == "divisibleBy":
                also.append(node.derive(multipleOf=self._keyword(node, keyword, value, scope)))
            elif (read := self._keyword(node, keyword, value, scope)) is not None:
                node.keywords[keyword] = read
        if also:
            node.keywords["allOf"] = [*also, *node.get("allOf")]
        if "contains" in schema and self._draft == 2020:
            node.keywords["evaluates"] = node.get("contains")
        for name, member in schema.get("properties", {}).items():
            if member not in _FORBIDDEN:
                node.keywords["closed"] = True
            # Draft 3's way to require a property, which people still write.
            if isinstance(member, dict) and member.get("required") is True:
                node.keywords.setdefault("assumed", []).append(node.derive(required=[name]))

    def _keyword(self, node: Node, keyword: str, value: Any, scope: Scope) -> Any:
        """Checks a keyword, and returns its value as nodes hold it, or None for an annotation."""
        path = step(node.path, keyword)
        if keyword == "type":
            return _types(node, value)
        if keyword == "required":
            return None if isinstance(value, bool) else _names(node, keyword, value)
        if keyword == "not":
            return [self._node(value, path, scope)]
        if keyword in _SCHEMAS:
            return self._node(value, path, scope)
        if keyword in _LISTS:
            _expect(isinstance(value, list), node, keyword, "a list of schemas", value)
            return [self._node(item, step(path, index), scope) for index, item in enumerate(value)]
        if keyword in _MAPS:
            _expect(isinstance(value, dict), node, keyword, "an object", value)
            return {name: self._node(item, step(path, name), scope) for name, item in value.items()}
        if keyword in _COUNTS:
            holds = _is_number(value) and value >= 0 and value == int(value)
            _expect(holds, node, keyword, "a whole number, 0 or more", value)
            return int(value)
        if keyword in _BOUNDS:
            _expect(_is_number(value), node, keyword, "a number", value)
            _expect(keyword not in _STEPS or value > 0, node, keyword, "above 0", value)
        elif keyword in ("pattern", "format"):
            _expect(isinstance(value, str), node, keyword, "a string", value)
        elif keyword == "uniqueItems":
            _expect(isinstance(value, bool), node, keyword, "a boolean", value)
        else:
            return None
        return value

    def _dependency(self, node: Node, keyword: str, name: str, needs: Any, scope: Scope) -> Node:
        if isinstance(needs, str) and self._draft == 3:
            needs = [needs]
        if isinstance(needs, list):
            then = node.derive(required=_names(node, keyword, needs))
        else:
            then = self._node(needs, step(step(node.path, keyword), name), scope)
        present = node.derive(type={"object"}, required=[name], allOf=[then])
        return node.derive(anyOf=[present, node.derive(properties={name: NOTHING})])

    def _draft_3_union(self, node: Node, keyword: str, value: Any, scope: Scope) -> Node:
        """Reads `extends`, `disallow` or `type`: one or more schemas, or the names of types."""
        parts = []
        path = step(node.path, keyword)
        for index, item in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(item, str) and keyword != "extends":
                parts.append(node.derive(type=TYPES if item == "any" else _types(node, item)))
            else:
                parts.append(self._node(item, path if index is None else step(path, index), scope))
        if keyword == "type" and len(parts) != 1:
            return node.derive(anyOf=parts)
        return Node(node.path, {"not" if keyword == "disallow" else "allOf": parts})

    def _check_no_loop(self) -> None:
        """Refuses a recursion through no property or item, which no value could be checked by."""
        graph: dict[Node, list[Node]] = {}
        queue = list(self._nodes.values())
        for node in queue:
            if node not in graph:
                in_place = ("allOf", "anyOf", "oneOf", "not", "assumed")
                graph[node] = [child for keyword in in_place for child in node.get(keyword)]
                queue += graph[node]
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            why = "leads back to itself without passing through a property or an item"
            raise refusal(error.args[1][0].path, "$ref", why) from None
