"""The schema that a tool's arguments are held to: all of it, or as much as can be enforced."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from specfleet_common.errors import RequestError
from specfleet_common.grammar.constraint import styled_schema
from specfleet_common.grammar.schema.node import SchemaError, refusal
from specfleet_common.protocol.chat import Function

Json = dict[str, Any]

_MAX_DROPPED = 16
_MAX_REFERENCES = 8
_NO_ARGUMENTS: Json = {"const": {}}
# With one of these, an object whose `properties` are empty may still have some.
_OPENERS = (
    *("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"),
    *("required", "minProperties", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"),
    *("$dynamicRef", "$recursiveRef", "extends", "disallow"),
)


def arguments_schema(function: Function, whitespace: str, check: Callable[[Json], None]) -> Json:
    """Unless the tool is strict, each part that is refused is dropped, and at worst all are."""
    if not function.parameters or _lists_nothing(function.parameters):
        return styled_schema(_NO_ARGUMENTS, "fixed")
    schema: Json = copy.deepcopy(function.parameters)
    styled = None
    for _ in range(_MAX_DROPPED):
        try:
            check(styled := styled_schema(_as_object(schema), whitespace))
        except (RequestError, RecursionError) as error:
            if function.strict:
                raise
            if not (isinstance(error, SchemaError) and _drop(schema, error.path, error.keyword)):
                break
        else:
            return styled
    if styled:
        with suppress(RequestError, RecursionError):
            check(styled := _without_lengths(styled))
            return styled
    return styled_schema({"type": "object"}, whitespace)


def _without_lengths(styled: Json) -> Json:
    """Drops the strings' lengths, which are what most often makes a sound schema too costly."""

    def without(option: Json) -> Json:
        if "anyOf" in option:
            return {"anyOf": list(map(without, option["anyOf"]))}
        return {key: value for key, value in option.items() if not key.endswith("Length")}

    return styled | {"$defs": {name: without(one) for name, one in styled["$defs"].items()}}


def _lists_nothing(parameters: Json) -> bool:
    """Whether it is how clients write a tool without parameters. As a value, it is any object."""
    parts: list[Any] = [parameters]
    for part in parts:  # grows as it goes
        if not isinstance(part, dict) or len(parts) > _MAX_REFERENCES:
            return False
        if part.get("type", "object") not in ("object", ["object"]) or part.get("properties"):
            return False
        if any(part.get(keyword, False) not in (False, []) for keyword in _OPENERS):
            return False
        if "$ref" in part:
            is_pointer = isinstance(path := part["$ref"], str) and path.startswith("#/")
            parts.append(_find(parameters, path)[2] if is_pointer else None)
    return any(part.get("properties") == {} for part in parts)


def _as_object(schema: Json) -> Json:
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise refusal("#", "type", "must be 'object', because arguments have names")
    return schema | {"type": "object", "nullable": False}


def _find(schema: Json, path: str) -> tuple[Any, str | int, Any]:
    """Gives the parent, the key and the subschema at a pointer; None for what is not there."""
    parent: Any = None
    node: Any = schema
    key: str | int = ""
    try:
        for step in path.split("/")[1:]:
            key = (
                int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")
            )
            parent, node = node, node[key]
    except (LookupError, TypeError, ValueError):
        return None, "", None
    return parent, key, node


def _drop(schema: Json, path: str, keyword: str) -> bool:
    """Removes the keyword, or else the subschema that holds it. False if neither can be found."""
    parent, key, node = _find(schema, path)
    if isinstance(node, dict) and keyword in node:
        del node[keyword]
    elif parent is not None:
        parent[key] = {}
    else:
        return False
    return True
