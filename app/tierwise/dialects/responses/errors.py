"""Errors in a Responses stream. Outside one, the envelope is that of Chat Completions."""

import msgspec

from tierwise.core.errors import RequestError
from tierwise.core.response import ModelResponse
from tierwise.dialects import sse
from tierwise.dialects.chat.errors import encode_error
from tierwise.dialects.conversion import JsonObject
from tierwise.dialects.reported_errors import STATUS_BY_NAME
from tierwise.dialects.responses.response import build_envelope


def encode_error_event(
    error: RequestError, response: JsonObject | None = None, sequence: int = 0
) -> bytes:
    """The SDKs raise only on an event that holds `error`; Codex reads only `response.failed`."""
    code = {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(error.status, "server_error")
    # Codex retries an unknown code. A name that ends in `_error` is an error's type.
    if error.code in STATUS_BY_NAME and not error.code.endswith("_error"):
        code = error.code
    detail = {"code": code, "message": str(error)}
    failed_response = (response or build_envelope({}, ModelResponse())) | {
        "status": "failed",
        "error": detail,
    }
    return sse.encode_typed_event(
        "error",
        **detail,
        param=error.param,
        **msgspec.json.decode(encode_error(error)),
        sequence_number=sequence,
    ) + sse.encode_typed_event(
        "response.failed", response=failed_response, sequence_number=sequence + 1
    )
