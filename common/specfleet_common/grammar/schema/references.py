"""Finds the subschema that a `$ref`, `$dynamicRef` or `$recursiveRef` points to."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from specfleet_common.errors import RequestError, quote
from specfleet_common.grammar.schema.drafts import FOREIGN
from specfleet_common.grammar.schema.node import refusal, step

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

# Where subschemas stand. Anywhere else, an `$id` or an anchor is data and names nothing.
_HOLD_SCHEMAS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"}
_HOLD_SCHEMAS |= {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
_HOLD_SCHEMAS |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_HOLD_SCHEMAS |= {"extends", "disallow"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependencies", "dependentSchemas"}
_HOLD_NAMED_SCHEMAS |= {"$defs", "definitions"}
_RECURSIVE = ""  # the name of the dynamic anchor that `$recursiveAnchor` sets

Located = tuple[Any, str]  # a subschema and its path


@dataclass(frozen=True)
class Scope:
    """All that the references in a subschema depend on."""

    base: str
    # Each dynamic anchor met on the way here, with the first resource that had it.
    anchors: frozenset[tuple[str, str]] = frozenset()


def follow(target: Any, pointer: str) -> Iterator[tuple[str, Any]]:
    """Yields each name in the JSON pointer of a `$ref`, and what it leads to."""
    for part in unquote(pointer).split("/")[1:]:
        name = part.replace("~1", "/").replace("~0", "~")
        target = target[int(name) if isinstance(target, list) else name]
        yield name, target


class References:
    """The resources and anchors of one schema document."""

    def __init__(self, root: Any, draft: int) -> None:
        self._draft = draft
        self._addresses: dict[str, Located] = {"": (root, "#")}
        # Names given in another draft's way, or in OpenAPI's. They never hide a proper one.
        self._fallbacks: dict[str, Located] = {}
        self._dynamic: dict[str, dict[str, Located]] = {}
        self._bases: dict[int, str] = {}
        self._index(root, "#", "", is_proper=True)
        self._addresses = self._fallbacks | self._addresses
        if self._dynamic and not re.search(r'"\$(dynamic|recursive)Ref"', json.dumps(root)):
            self._dynamic = {}  # scopes would differ to no effect
        self.root_scope = self._entering(self._bases.get(id(root), ""), Scope(""))

    def scope_of(self, schema: Any, outer: Scope) -> Scope:
        base = self._bases.get(id(schema), outer.base)
        return outer if base == outer.base else self._entering(base, outer)

    def resolve(
        self, keyword: str, reference: str, path: str, scope: Scope
    ) -> tuple[Any, str, Scope]:
        """Returns the target of the reference at `path`, with the target's own path and scope."""
        address, fragment = _join(scope.base, reference, path)
        if address not in self._addresses:
            why = f"points outside the schema, to {quote(reference)}, and nothing is fetched"
            raise refusal(path, keyword, why)
        try:
            target, place, base = self._look_up(address, fragment)
        except (LookupError, TypeError, ValueError):
            raise refusal(path, keyword, f"points to nothing: {quote(reference)}") from None
        if keyword != "$ref" and fragment in self._dynamic.get(base, ()):
            is_its_kind = (keyword == "$recursiveRef") == (fragment == _RECURSIVE)
            base = dict(scope.anchors).get(fragment, base) if is_its_kind else base
            target, place = self._dynamic[base][fragment]
        return target, place, self._entering(base, scope)

    def _look_up(self, address: str, fragment: str) -> tuple[Any, str, str]:
        is_anchor = bool(fragment) and not fragment.startswith("/")
        target, path = self._addresses[f"{address}#{fragment}" if is_anchor else address]
        base = self._bases.get(id(target), address)
        for name, inner in () if is_anchor else follow(target, fragment):
            target = inner
            path = step(path, name)
            base = self._bases.get(id(target), base)
        return target, path, base

    def _entering(self, base: str, outer: Scope) -> Scope:
        if base not in self._dynamic:
            return Scope(base, outer.anchors)
        anchors = dict.fromkeys(self._dynamic[base], base) | dict(outer.anchors)
        return Scope(base, frozenset(anchors.items()))

    def _index(self, schema: Any, path: str, base: str, is_proper: bool) -> None:
        if isinstance(schema, list):
            for index, item in enumerate(schema):
                self._index(item, step(path, index), base, is_proper)
        if not isinstance(schema, dict):
            return
        base = self._bases[id(schema)] = self._register(schema, path, base, is_proper)
        for keyword, value in schema.items():
            is_known = is_proper and keyword not in FOREIGN[self._draft]
            if keyword in _HOLD_SCHEMAS or (keyword == "type" and self._draft == 3):
                is_known &= not (keyword == "additionalItems" and self._draft == 2020)
                self._index(value, step(path, keyword), base, is_known)
            elif keyword in _HOLD_NAMED_SCHEMAS:
                self._index_named(value, step(path, keyword), base, is_known)
            elif keyword == "components" and path == "#" and isinstance(value, dict):
                self._index_named(value.get("schemas"), "#/components/schemas", base, False)

    def _index_named(self, schemas: Any, path: str, base: str, is_proper: bool) -> None:
        if isinstance(schemas, dict):
            for name, schema in schemas.items():
                self._index(schema, step(path, name), base, is_proper)

    def _register(self, schema: dict[str, Any], path: str, base: str, is_proper: bool) -> str:
        """Notes the names that a subschema gives itself, and returns its base."""

        def note(address: str, is_known: bool) -> None:
            table = self._addresses if is_proper and is_known else self._fallbacks
            table.setdefault(address, (schema, path))

        is_resource = path == "#"
        name = schema.get("id" if self._draft <= 4 else "$id")
        if isinstance(name, str) and not (self._draft <= 7 and "$ref" in schema and path != "#"):
            base, anchor = _join(base, name, path)
            if anchor:
                note(f"{base}#{anchor}", self._draft <= 7)
            is_resource |= not anchor
        if is_resource:
            note(base, True)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(keyword), str):
                note(f"{base}#{schema[keyword]}", keyword not in FOREIGN[self._draft])
        dynamic = schema.get("$dynamicAnchor")
        if is_proper and dynamic and isinstance(dynamic, str):
            self._dynamic.setdefault(base, {}).setdefault(dynamic, (schema, path))
        if is_proper and is_resource and schema.get("$recursiveAnchor") is True:
            self._dynamic.setdefault(base, {}).setdefault(_RECURSIVE, (schema, path))
        return base


def _join(base: str, reference: str, path: str) -> tuple[str, str]:
    if reference.startswith("#"):  # urljoin loses the base when it is a URN
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        why = f"{quote(reference)} at {quote(path)} is no URI"
        raise RequestError("invalid_request", why) from None
    return address, fragment
