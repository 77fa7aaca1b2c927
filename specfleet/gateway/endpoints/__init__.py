"""An endpoint for each dialect: it turns a body into requests, and their events into its answer."""

from typing import Any

from specfleet.gateway.endpoints.base import Endpoint
from specfleet.gateway.endpoints.chat import ChatEndpoint
from specfleet.gateway.endpoints.completions import CompletionsEndpoint
from specfleet_common.errors import invalid, quote

ENDPOINTS: dict[str, type[Endpoint[Any]]] = {
    endpoint.path: endpoint for endpoint in (ChatEndpoint, CompletionsEndpoint)
}


def read_call(path: object, data: object) -> Endpoint[Any]:
    """Reads the body of a call to `path`, and makes every check that needs no model."""
    if not isinstance(path, str) or path not in ENDPOINTS:
        raise invalid("url", f"should be {' or '.join(ENDPOINTS)}, got {quote(path)}")
    if not isinstance(data, dict):
        raise invalid("body", f"should be a JSON object, got {quote(data)}")
    return ENDPOINTS[path](data)
