"""OpenAI's error envelope."""

import msgspec

from tierwise.core.errors import RequestError
from tierwise.dialects import sse

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def encode_error(error: RequestError) -> bytes:
    error_type = _ERROR_TYPES.get(
        error.status, "server_error" if error.status >= 500 else "invalid_request_error"
    )
    return msgspec.json.encode(
        {
            "error": {
                "message": str(error),
                "type": error_type,
                "param": error.param,
                "code": error.code,
            }
        }
    )


def encode_error_event(error: RequestError) -> bytes:
    return sse.encode_event(encode_error(error))
