"""Checks a JSON schema of any draft and reads it into nodes."""

import re
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from specfleet_common.errors import RequestError, did_you_mean, quote
from specfleet_common.grammar.schema.node import ANYTHING, NOTHING, NUMBERS, TYPES, Node, refusal

_COUNTS = {end + of for end in ("min", "max") for of in ("Length", "Items", "Properties")}
_COUNTS |= {"minContains", "maxContains"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SCHEMAS = {"items", "additionalProperties", "propertyNames", "contains"}
_SCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_UNSUPPORTED = {"$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"}
_NOT_SCHEMAS = {"const", "enum", "default", "examples", "example"}
_NAMED = {*_MAPS, *_DEPENDENCIES, "$defs", "definitions"}

# The keywords that each draft does not know.
_FOREIGN = {2020: {"dependencies"}, 2019: {"dependencies", "prefixItems"}}
_FOREIGN[7] = {"prefixItems", "dependentRequired", "dependentSchemas", "minContains", "maxContains"}
_FOREIGN[7] |= {"unevaluatedItems", "unevaluatedProperties"}
_FOREIGN[6] = _FOREIGN[7] | {"if", "then", "else"}
_FOREIGN[4] = _FOREIGN[3] = _FOREIGN[6] | {"const", "contains", "propertyNames"}


def read_schema(schema: Any) -> Node:
    return _Reader(schema).read()


def _step(path: str, name: object) -> str:
    return f"{path}/{str(name).replace('~', '~0').replace('/', '~1')}"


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
    """Reads one schema document, and resolves its references."""

    def __init__(self, root: Any) -> None:
        self._root = root
        declared = root.get("$schema") if isinstance(root, dict) else None
        match = re.search(r"draft[-/]0?(3|4|6|7|2019)\b", str(declared))
        self._draft = int(match[1]) if match else 2020
        self._addresses: dict[str, tuple[Any, str]] = {"": (root, "#")}
        self._bases: dict[int, str] = {}
        self._nodes: dict[int, Node] = {}
        self._unread: list[tuple[Node, dict[str, Any], str]] = []

    def read(self) -> Node:
        self._index(self._root, "#", "")
        root = self._node(self._root, "#")
        for node, schema, base in self._unread:  # grows as it goes, so chains need no recursion
            self._fill(node, schema, base)
        self._check_no_loop()
        return root

    def _index(self, schema: Any, path: str, base: str) -> None:
        """Finds the schemas that `$id` and `$anchor` name."""
        if isinstance(schema, list):
            for index, item in enumerate(schema):
                self._index(item, _step(path, index), base)
        if not isinstance(schema, dict):
            return
        name = schema.get("id" if self._draft <= 4 else "$id")
        if isinstance(name, str) and not (self._draft <= 7 and "$ref" in schema and path != "#"):
            base, anchor = _join(base, name, path)
            self._addresses.setdefault(f"{base}#{anchor}" if anchor else base, (schema, path))
            if path == "#":
                self._addresses[base] = (schema, path)
        if isinstance(schema.get("$anchor"), str):
            self._addresses[f"{base}#{schema['$anchor']}"] = (schema, path)
        self._bases[id(schema)] = base
        for keyword, value in schema.items():
            if keyword in _NAMED and isinstance(value, dict):
                for member, item in value.items():
                    self._index(item, _step(_step(path, keyword), member), base)
            elif keyword not in _NOT_SCHEMAS and isinstance(value, list | dict):
                self._index(value, _step(path, keyword), base)

    def _node(self, schema: Any, path: str) -> Node:
        if isinstance(schema, bool):
            return ANYTHING if schema else Node(path, NOTHING.keywords)
        if not isinstance(schema, dict):
            why = f"must be an object or a boolean, got {quote(schema)}"
            raise refusal(path, "schema", why)
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = node = Node(path)
            self._unread.append((node, schema, self._bases.get(id(schema), "")))
        return self._nodes[id(schema)]

    def _fill(self, node: Node, schema: dict[str, Any], base: str) -> None:
        ignored = schema.keys() & _FOREIGN[self._draft]
        if self._draft <= 7 and "$ref" in schema:
            ignored = schema.keys() - {"$ref"}
        self._keywords(node, {k: v for k, v in schema.items() if k not in ignored}, base)
        assumed = node.derive()
        self._keywords(assumed, {k: v for k, v in schema.items() if k in ignored}, base)
        if assumed.keywords:
            node.keywords.setdefault("assumed", []).append(assumed)

    def _keywords(self, node: Node, schema: dict[str, Any], base: str) -> None:
        schema = _modernised(schema)
        also: list[Node] = []
        for keyword, value in schema.items():
            if keyword == "$ref":
                also.append(self._follow(node, value, base))
            elif keyword in ("enum", "const"):
                values = [value] if keyword == "const" else value
                _expect(isinstance(values, list), node, keyword, "a list", value)
                also.append(_one_of_values(node, values))
            elif keyword == "if":
                test, then, otherwise = (
                    self._node(schema.get(part, True), _step(node.path, part))
                    for part in ("if", "then", "else")
                )
                cases = [test, then], [test.negation(), otherwise]
                also.append(node.derive(anyOf=[node.derive(allOf=case) for case in cases]))
            elif keyword in _DEPENDENCIES:
                _expect(isinstance(value, dict), node, keyword, "an object", value)
                also += [self._dependency(node, keyword, *item) for item in value.items()]
            elif (read := self._keyword(node, keyword, value)) is not None:
                node.keywords[keyword] = read
        if also:
            node.keywords["allOf"] = [*also, *node.get("allOf")]
        if "properties" in schema:
            node.keywords["closed"] = True
            # Draft 3's way to require a property, which people still write.
            for name, member in schema["properties"].items():
                if isinstance(member, dict) and member.get("required") is True:
                    node.keywords.setdefault("assumed", []).append(node.derive(required=[name]))

    def _keyword(self, node: Node, keyword: str, value: Any) -> Any:
        """Checks a keyword, and returns its value as nodes hold it, or None for an annotation."""
        path = _step(node.path, keyword)
        if keyword in _UNSUPPORTED:
            raise refusal(node.path, keyword, "is not supported")
        if keyword == "type":
            return _types(node, value)
        if keyword == "required":
            return None if isinstance(value, bool) else _names(node, keyword, value)
        if keyword == "not":
            return [self._node(value, path)]
        if keyword in _SCHEMAS:
            return self._node(value, path)
        if keyword in _LISTS:
            _expect(isinstance(value, list), node, keyword, "a list of schemas", value)
            return [self._node(item, _step(path, index)) for index, item in enumerate(value)]
        if keyword in _MAPS:
            _expect(isinstance(value, dict), node, keyword, "an object", value)
            return {name: self._node(item, _step(path, name)) for name, item in value.items()}
        if keyword in _COUNTS:
            holds = _is_number(value) and value >= 0 and value == int(value)
            _expect(holds, node, keyword, "a whole number, 0 or more", value)
            return int(value)
        if keyword in _BOUNDS:
            _expect(_is_number(value), node, keyword, "a number", value)
            _expect(keyword != "multipleOf" or value > 0, node, keyword, "above 0", value)
        elif keyword in ("pattern", "format"):
            _expect(isinstance(value, str), node, keyword, "a string", value)
        elif keyword == "uniqueItems":
            _expect(isinstance(value, bool), node, keyword, "a boolean", value)
        else:
            return None
        return value

    def _dependency(self, node: Node, keyword: str, name: str, needs: Any) -> Node:
        if isinstance(needs, list):
            then = node.derive(required=_names(node, keyword, needs))
        else:
            then = self._node(needs, _step(_step(node.path, keyword), name))
        present = node.derive(type={"object"}, required=[name], allOf=[then])
        return node.derive(anyOf=[present, node.derive(properties={name: NOTHING})])

    def _follow(self, node: Node, reference: Any, base: str) -> Node:
        _expect(isinstance(reference, str), node, "$ref", "a string", reference)
        address, fragment = _join(base, reference, node.path)
        if address not in self._addresses:
            why = f"points outside the schema, to {quote(reference)}, and nothing is fetched"
            raise refusal(node.path, "$ref", why)
        try:
            if fragment and not fragment.startswith("/"):
                return self._node(*self._addresses[f"{address}#{fragment}"])
            target, path = self._addresses[address]
            for step in unquote(fragment).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
                path = _step(path, name)
        except (LookupError, TypeError, ValueError):
            raise refusal(node.path, "$ref", f"points to nothing: {quote(reference)}") from None
        return self._node(target, path)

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


def _join(base: str, reference: str, path: str) -> tuple[str, str]:
    if reference.startswith("#"):  # urljoin loses the base when it is a URN
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        why = f"{quote(reference)} at {quote(path)} is no URI"
        raise RequestError("invalid_request", why) from None
    return address, fragment


def _modernised(schema: dict[str, Any]) -> dict[str, Any]:
    schema = dict(schema)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    return schema
