"""Describes the calls' bodies for /openapi.json. FastAPI cannot, because we read them ourselves."""

from typing import Any

from pydantic import create_model

from specfleet.gateway.translate import BODIES, Json, own_fields
from specfleet_common.protocol.request import Request


def describe_body(path: str) -> Json:
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in Request.model_fields.items()
        if name in own_fields(path)
    }
    model = create_model(BODIES[path].__name__, __base__=BODIES[path], __doc__=None, **fields)
    schema = model.model_json_schema()
    definitions = schema.pop("$defs")

    def inline(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inline, value))
        if not isinstance(value, dict):
            return value
        if "$ref" in value:
            return inline(definitions[value["$ref"].rpartition("/")[2]])
        return {key: inline(item) for key, item in value.items()}

    content = {"application/json": {"schema": inline(schema)}}
    return {"requestBody": {"required": True, "content": content}}
