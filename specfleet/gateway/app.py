"""The gateway's routes, and the API keys that guard them."""

import asyncio
import time
from datetime import UTC, datetime

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from specfleet import __version__
from specfleet.gateway.call import Call
from specfleet.gateway.endpoints import ENDPOINTS
from specfleet.gateway.endpoints.errors import HttpError
from specfleet.gateway.endpoints.responses.endpoint import ResponsesEndpoint
from specfleet.gateway.fleets import Fleets, served_models
from specfleet.gateway.openapi import describe_body
from specfleet.gateway.parsing import BodyParser
from specfleet.gateway.playground.page import playground_response
from specfleet.gateway.response import WhileListening, error_response, is_anthropic
from specfleet.gateway.stored.routes import StoredResponses
from specfleet.gateway.tenants import Tenants
from specfleet_common.errors import RequestError, invalid, quote, too_large
from specfleet_common.protocol.entry import MAX_ENTRY_BYTES
from specfleet_common.protocol.events import Json


def create_app(
    fleets: Fleets, tenants: Tenants, metrics: CollectorRegistry, closing: asyncio.Event
) -> FastAPI:
    """Makes the gateway's app. Setting `closing` ends the open calls in an error."""
    parser = BodyParser(fleets.max_context)
    stored = StoredResponses(fleets, closing)

    async def authorize(request: Request) -> None:
        request.state.caller = tenants.authorize(request.headers)

    async def answer(request: Request) -> Response:
        endpoint = await parser.parse(request.scope["route"].path, await _read_body(request))
        fleet = await fleets.choose(endpoint.requests[0].get("model"))
        request.state.caller.assign(endpoint.requests)
        await fleet.suit(endpoint.requests)
        call = Call(endpoint, fleet, request.state.caller, request.state.traceparent, closing)
        if isinstance(endpoint, ResponsesEndpoint):
            return await stored.create(call, endpoint)
        return WhileListening(call.id, call.serve)

    guarded = APIRouter(dependencies=[Depends(authorize)])
    for path, kind in ENDPOINTS.items():
        guarded.post(path, name=kind.operation, openapi_extra=describe_body(kind))(answer)
    stored.add_routes(guarded)
    _add_model_routes(guarded, fleets)

    # The pages of documentation would load their scripts from other hosts.
    app = FastAPI(title="specfleet", version=__version__, docs_url=None, redoc_url=None)
    app.include_router(guarded)

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def playground() -> Response:
        return playground_response()

    @app.get("/health")
    async def health() -> Json:
        await fleets.check_any_ready()
        return {"status": "ok"}

    @app.get("/version")
    async def version() -> Json:
        return {"version": __version__}

    @app.get("/metrics", response_class=Response)
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    for failure in (RequestError, HttpError, HTTPException, Exception):
        app.add_exception_handler(failure, _refuse)
    return app


def _add_model_routes(router: APIRouter, fleets: Fleets) -> None:
    created = int(time.time())

    def describe(fleet: Json, request: Request) -> Json:
        name, context = fleet["model"], fleet["max_context"]
        if is_anthropic(request.scope):
            since = datetime.fromtimestamp(created, UTC).isoformat()
            model = {"id": name, "type": "model", "display_name": name, "created_at": since}
            return model | {"lifecycle": "active", "max_input_tokens": context}
        model = {"id": name, "object": "model", "created": created}
        return model | {"owned_by": "specfleet", "max_model_len": context}

    @router.get("/v1/models")
    async def list_models(request: Request) -> Json:
        models = [describe(fleet, request) for fleet in await fleets.records()]
        page = {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
        return (page if is_anthropic(request.scope) else {"object": "list"}) | {"data": models}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Json:
        for fleet in (records := await fleets.records()):
            if fleet["model"] == name:
                return describe(fleet, request)
        problem = f"this gateway serves {served_models(records)}, not {quote(name)}"
        raise RequestError("model_not_found", problem, "model")


async def _read_body(request: Request) -> bytes:
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > MAX_ENTRY_BYTES:
                raise too_large("body", f"has over {MAX_ENTRY_BYTES} bytes")
    except ClientDisconnect:
        raise invalid("body", "was cut off") from None
    return bytes(data)


async def _refuse(request: Request, error: Exception) -> Response:
    scope = request.scope
    if isinstance(error, RequestError | HttpError):
        return error_response(scope, error)
    if not isinstance(error, HTTPException):
        return error_response(scope, RequestError("internal", "the gateway failed; see its log"))
    message = f"{error.detail}: {request.method} {quote(scope['path'])}; see /openapi.json"
    response = error_response(scope, HttpError(error.status_code, "unknown_url", message))
    response.headers.update(error.headers or {})
    return response
