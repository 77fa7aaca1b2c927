"""What differs between the drafts of JSON Schema, and OpenAPI's dialect of it."""

import re
from typing import Any

_DRAFT_3_ONLY = {"extends", "disallow", "divisibleBy"}
_NEVER_AGAIN = _DRAFT_3_ONLY | {"dependencies"}

# The keywords that each draft does not know.
FOREIGN = {2020: _NEVER_AGAIN | {"$recursiveRef"}}
FOREIGN[2019] = _NEVER_AGAIN | {"$dynamicRef", "$dynamicAnchor", "prefixItems"}
FOREIGN[7] = (FOREIGN[2019] | FOREIGN[2020]) - {"dependencies"}
FOREIGN[7] |= {"dependentRequired", "dependentSchemas", "minContains", "maxContains"}
FOREIGN[7] |= {"unevaluatedItems", "unevaluatedProperties", "$defs", "$anchor", "contentSchema"}
FOREIGN[6] = FOREIGN[7] | {"if", "then", "else"}
FOREIGN[4] = FOREIGN[6] | {"const", "contains", "propertyNames"}
FOREIGN[3] = FOREIGN[4] - _DRAFT_3_ONLY

# The keywords besides `type` and `enum` that can bar null.
_MAY_BAR_NULL = {"$ref", "$dynamicRef", "$recursiveRef", "const", "extends", "disallow"}
_MAY_BAR_NULL |= {"allOf", "anyOf", "oneOf", "not", "if"}


def draft_of(schema: Any) -> int:
    """Returns the number or year of the draft that a document declares, or else the latest."""
    declared = schema.get("$schema") if isinstance(schema, dict) else None
    match = re.search(r"draft[-/]0?(3|4|6|7|2019)\b", str(declared))
    return int(match[1]) if match else 2020


def split_by_draft(schema: dict[str, Any], draft: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a schema into the keywords that its draft obeys, and those that it ignores."""
    foreign = schema.keys() - {"$ref"} if draft <= 7 and "$ref" in schema else FOREIGN[draft]
    obeyed = {keyword: value for keyword, value in schema.items() if keyword not in foreign}
    ignored = {keyword: value for keyword, value in schema.items() if keyword in foreign}
    if "contains" in obeyed and ignored.keys() & {"minContains", "maxContains"}:
        ignored["contains"] = obeyed["contains"]
    return _modernised(obeyed), _modernised(ignored)


def with_null(schema: dict[str, Any]) -> dict[str, Any] | None:
    """Adds null to `type` and `enum`. Returns None if another keyword might still bar it."""
    if schema.keys() & _MAY_BAR_NULL:
        return None
    schema = dict(schema)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    for keyword, null in (("type", "null"), ("enum", None)):
        if isinstance(schema.get(keyword), list):
            schema[keyword] = [*schema[keyword], null]
    return schema


def _modernised(schema: dict[str, Any]) -> dict[str, Any]:
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    return schema
