"""An endpoint for each dialect: it turns a body into requests, and their events into its answer."""

from collections.abc import Collection
from typing import Any

from specfleet.gateway.endpoints.base import Endpoint
from specfleet.gateway.endpoints.choices.chat import ChatEndpoint
from specfleet.gateway.endpoints.choices.completions import CompletionsEndpoint
from specfleet.gateway.endpoints.messages.endpoint import CountTokensEndpoint, MessagesEndpoint
from specfleet.gateway.endpoints.responses.endpoint import ResponsesEndpoint
from specfleet.gateway.endpoints.tokens import DetokenizeEndpoint, TokenizeEndpoint
from specfleet_common.errors import invalid, quote

ENDPOINTS: dict[str, type[Endpoint[Any]]] = {
    endpoint.path: endpoint
    for endpoint in (
        *(ChatEndpoint, CompletionsEndpoint, ResponsesEndpoint),
        *(MessagesEndpoint, CountTokensEndpoint, TokenizeEndpoint, DetokenizeEndpoint),
    )
}


def read_call(path: object, data: object, paths: Collection[str] = ENDPOINTS) -> Endpoint[Any]:
    """Reads the body of a call to one of `paths`, and makes every check that needs no model."""
    if not isinstance(path, str) or path not in paths:
        raise invalid("url", f"should be {' or '.join(paths)}, got {quote(path)}")
    if not isinstance(data, dict):
        raise invalid("body", f"should be a JSON object, got {quote(data)}")
    return ENDPOINTS[path](data)
