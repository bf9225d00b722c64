"""Parses the error objects of all three APIs, including one inside a 200 body or stream."""

from typing import Any

import msgspec

from tierwise.core.errors import InvalidResponseError

# The `code` or `type` values that imply each status, for an error that has no status of its own.
_NAMES_BY_STATUS = {
    400: "invalid_request_error invalid_request invalid_argument failed_precondition "
    "context_length_exceeded exceed_context_size_error string_above_max_length invalid_prompt "
    "content_filter content_policy_violation bio_policy cyber_policy misalignment_policy_violation "
    "data_residency_mismatch invalid_image invalid_image_format invalid_base64_image "
    "invalid_image_url image_too_large image_too_small image_parse_error invalid_image_mode "
    "image_content_policy_violation image_file_too_large unsupported_image_media_type "
    "empty_image_file failed_to_download_image image_file_not_found",
    401: "authentication_error invalid_api_key unauthenticated",
    402: "billing_error",
    403: "permission_error permission_denied",
    404: "not_found_error model_not_found",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error rate_limit_exceeded resource_exhausted insufficient_quota",
    504: "timeout_error",
    529: "overloaded_error",
}
STATUS_BY_NAME = {
    name: status for status, names in _NAMES_BY_STATUS.items() for name in names.split()
}
_TRANSIENT_CLIENT_STATUSES = (408, 409, 429)
_QUOTA_CODE = "insufficient_quota"  # has status 429, but a retry cannot succeed
_MAX_CODE_LENGTH = 64


def find_error(body: Any) -> dict[str, Any] | None:
    """Return the error object of a decoded body. Gemini uses an array, and Mistral no envelope."""
    body = _get_first_item(body)
    if not isinstance(body, dict):
        return None
    error = body if body.get("object") == "error" else _get_first_item(body.get("error"))
    if isinstance(error, str):
        return {"message": error}
    return error if isinstance(error, dict) else None


def normalize_error_body(data: bytes) -> bytes:
    """Return `data` with the envelope that the SDKs expect, or unchanged if it has no error."""
    try:
        body = msgspec.json.decode(data)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return data
    error = find_error(body)
    if error is None or (isinstance(body, dict) and body.get("error") is error):
        return data
    return msgspec.json.encode({"error": error})


def build_reported_error(value: Any) -> InvalidResponseError:
    """Build the exception for `value`, the `error` field of a body or an event."""
    error = find_error({"error": value}) or {}
    metadata = error.get("metadata")
    openrouter_type = metadata.get("error_type") if isinstance(metadata, dict) else None
    labels = (error.get("code"), openrouter_type, error.get("status"), error.get("type"))
    names = [str(label) for label in labels if _is_error_name(label)]
    statuses = [int(text) for text in map(str, labels) if _is_error_status(text)]
    statuses += [STATUS_BY_NAME[name] for name in map(str.lower, names) if name in STATUS_BY_NAME]
    status = statuses[0] if statuses else 502
    is_client_error = status < 500 and status not in _TRANSIENT_CLIENT_STATUSES
    return InvalidResponseError(
        f"it reported an error: {error.get('message') or value}",
        status,
        code=names[0] if names else None,
        is_permanent=is_client_error or _QUOTA_CODE in names,
    )


def _get_first_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _is_error_name(label: object) -> bool:
    return isinstance(label, str) and len(label) <= _MAX_CODE_LENGTH and label.isidentifier()


def _is_error_status(text: str) -> bool:
    return len(text) == 3 and text.isdecimal() and text[0] in "45"
