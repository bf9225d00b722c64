"""Size-limited JSON bodies for FastAPI routes, whose own parsing has no limit."""

from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from tierwise.api.body import read_body
from tierwise.core.errors import RequestError

NO_STORE_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_MAX_JSON_BYTES = 4096


async def read_bytes(request: Request, limit: int) -> bytes:
    try:
        return await read_body(request.scope, request.receive, dict(request.headers.raw), limit)
    except ClientDisconnect:
        raise RequestError("The client disconnected before the body was complete.") from None


async def read_json[T](request: Request, body_type: type[T]) -> T:
    body = await read_bytes(request, _MAX_JSON_BYTES)
    try:
        return msgspec.json.decode(body, type=body_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"Invalid body: {error}") from None


def build_openapi_body(body_type: type) -> dict[str, Any]:
    """Return the OpenAPI description of a body that `read_json` reads."""
    schema = msgspec.json.schema(body_type)["$defs"][body_type.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def build_json_response(value: object) -> Response:
    return Response(
        msgspec.json.encode(value), headers=NO_STORE_HEADERS, media_type="application/json"
    )
