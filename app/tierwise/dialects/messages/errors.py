"""Anthropic's error envelope."""

import msgspec

from tierwise.core.errors import RequestError
from tierwise.dialects import sse

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def encode_error(error: RequestError) -> bytes:
    error_type = _ERROR_TYPES.get(
        error.status, "api_error" if error.status >= 500 else _ERROR_TYPES[400]
    )
    return msgspec.json.encode(
        {"type": "error", "error": {"type": error_type, "message": str(error)}, "request_id": None}
    )


def encode_error_event(error: RequestError) -> bytes:
    return sse.encode_named_event("error", encode_error(error))
