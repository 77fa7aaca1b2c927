"""The gateway's routes, and the API key that guards them."""

import asyncio
import json
import os
import secrets
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from specfleet import __version__
from specfleet.client.session import Session
from specfleet.gateway.answers import error_body
from specfleet.gateway.endpoints import ENDPOINTS, read_call
from specfleet.gateway.endpoints.base import Endpoint
from specfleet.gateway.openapi import describe_body
from specfleet.gateway.relay import check_ready, read_fleet
from specfleet.gateway.response import CallResponse, error_response
from specfleet_common.errors import RequestError, first_line, invalid, quote, too_large
from specfleet_common.protocol.entry import MAX_ENTRY_BYTES
from specfleet_common.protocol.events import Json

# A larger body is checked in a thread, so that open streams do not stall meanwhile.
_SMALL_BODY_BYTES = 2**14


def create_app(session: Session, api_key: str | None, closing: asyncio.Event) -> FastAPI:
    """Makes the gateway's app. Setting `closing` ends the open calls in an error."""
    created = int(time.time())
    key = os.fsencode(api_key or "").strip()  # one from a file often ends in a newline

    async def authorize(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key and not (given and secrets.compare_digest(given, key)):
            problem = "the API key is wrong" if given else "send the API key as a bearer token"
            raise HTTPException(401, problem, {"www-authenticate": "Bearer"})

    async def answer(request: Request) -> Response:
        path = request.scope["route"].path
        data = await _read_body(request)
        is_small = len(data) <= _SMALL_BODY_BYTES
        call = _parse(path, data) if is_small else await asyncio.to_thread(_parse, path, data)
        await check_ready(session)
        return CallResponse(session, call, request.state.traceparent, closing)

    async def served_model() -> Json:
        fleet = await read_fleet(session)
        model = {"id": fleet["model"], "object": "model", "created": created}
        return model | {"owned_by": "specfleet", "max_model_len": fleet["max_context"]}

    guarded = APIRouter(dependencies=[Depends(authorize)])

    for path, endpoint in ENDPOINTS.items():
        guarded.post(path, name=endpoint.operation, openapi_extra=describe_body(endpoint))(answer)

    @guarded.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [await served_model()]}

    @guarded.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        if (model := await served_model())["id"] != name:
            problem = f"this fleet serves {model['id']!r}, not {quote(name)}"
            raise RequestError("model_not_found", problem, "model")
        return model

    # The pages of documentation would load their scripts from other hosts.
    app = FastAPI(title="specfleet", version=__version__, docs_url=None, redoc_url=None)
    app.include_router(guarded)

    @app.get("/health")
    async def health() -> Json:
        await check_ready(session)
        return {"status": "ok"}

    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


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


def _parse(path: str, data: bytes) -> Endpoint[Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise invalid("body", f"is not JSON: {first_line(error)}") from None
    return read_call(path, body)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error)
    if not isinstance(error, HTTPException):
        return error_response(RequestError("internal", "the gateway failed; see its log"))
    status, message = error.status_code, error.detail
    if status != 401:
        message += f": {request.method} {quote(request.scope['path'])}; see /openapi.json"
    code = "invalid_api_key" if status == 401 else "unknown_url"
    return JSONResponse(error_body(status, code, message), status, error.headers)
