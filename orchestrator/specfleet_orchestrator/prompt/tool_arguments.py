"""The schema that a tool's arguments are held to: all of it, or as much as can be enforced."""

import copy
from collections.abc import Callable
from typing import Any

from specfleet_common.errors import RequestError
from specfleet_common.grammar.constraint import styled_schema
from specfleet_common.grammar.schema.node import SchemaError, refusal
from specfleet_common.protocol.chat import Function

Json = dict[str, Any]

_MAX_DROPPED = 16
_NO_ARGUMENTS: Json = {"const": {}}


def arguments_schema(function: Function, whitespace: str, check: Callable[[Json], None]) -> Json:
    """Unless the tool is strict, each part that is refused is dropped, and at worst all are."""
    schema: Json = copy.deepcopy(function.parameters or _NO_ARGUMENTS)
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
    return styled_schema({"type": "object"}, whitespace)


def _as_object(schema: Json) -> Json:
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise refusal("#", "type", "must be 'object', because arguments have names")
    return schema | {"type": "object"}


def _drop(schema: Json, path: str, keyword: str) -> bool:
    """Removes the keyword, or else the subschema that holds it. False if neither can be found."""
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
        return False
    if isinstance(node, dict) and keyword in node:
        del node[keyword]
    elif parent is not None:
        parent[key] = {}
    else:
        return False
    return True
