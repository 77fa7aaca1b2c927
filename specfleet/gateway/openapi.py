"""Describes the calls' bodies for /openapi.json. FastAPI cannot, because we read them ourselves."""

from typing import Any

from pydantic import create_model

from specfleet.gateway.endpoints.base import Endpoint
from specfleet_common.protocol.events import Json
from specfleet_common.protocol.request import Request


def describe_body(endpoint: type[Endpoint[Any]]) -> Json:
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in Request.model_fields.items()
        if name in endpoint.passed_fields()
    }
    body = endpoint.body_type
    model = create_model(body.__name__, __base__=body, __doc__=None, **fields)
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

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
