"""An error inside a 200 body or stream keeps its status and code."""

import json

import pytest

from tests.dialects.vendors import APIS, encode_event
from tests.dialects.wire import build_request, parse_events, parse_response, relay_stream
from tierwise.core.commands import Failure
from tierwise.core.errors import InvalidResponseError, RequestError
from tierwise.dialects import registry

CONTEXT_CODE = "context_length_exceeded"
ERRORS = [
    ({"code": CONTEXT_CODE}, (400, CONTEXT_CODE, True)),
    ({"code": 400, "metadata": {"error_type": CONTEXT_CODE}}, (400, CONTEXT_CODE, True)),
    ({"code": "402"}, (402, None, True)),
    ({"code": 400, "status": "INVALID_ARGUMENT"}, (400, "INVALID_ARGUMENT", True)),
    ({"code": "new_code", "type": "invalid_request_error"}, (400, "new_code", True)),
    ({"code": "insufficient_quota"}, (429, "insufficient_quota", True)),
    ({"code": "rate_limit_exceeded"}, (429, "rate_limit_exceeded", False)),
    ({"type": "overloaded_error"}, (529, "overloaded_error", False)),
    ({"code": 503}, (503, None, False)),
    ({"code": 200, "type": ["x"]}, (502, None, False)),
]


def get_meaning(error):
    assert "the cause" in str(error)
    return error.status, error.code, error.is_permanent


@pytest.mark.parametrize(("fields", "expected"), ERRORS)
@pytest.mark.parametrize("api", APIS)
def test_error_in_a_body(api, fields, expected):
    error = {"message": "the cause", **fields}
    bodies = [{"error": error}, [{"error": error}], {"error": [error]}]
    if api == "chat":
        bodies.append({"choices": [{"error": error, "finish_reason": "error", "message": {}}]})
    for body in bodies:
        with pytest.raises(InvalidResponseError) as raised:
            parse_response(build_request("chat"), api, body)
        assert get_meaning(raised.value) == expected


@pytest.mark.parametrize(("fields", "expected"), ERRORS)
@pytest.mark.parametrize("api", APIS)
def test_error_in_a_stream(api, fields, expected):
    error = {"message": "the cause", **fields}
    events = [{"type": "error", "error": error}]
    if api == "chat":
        events.append({"choices": [{"error": error, "finish_reason": "error"}]})
    elif api == "responses":
        events.append({"type": "response.failed", "response": {"status": "failed", "error": error}})
    for client in APIS:
        for event in events:
            with pytest.raises(InvalidResponseError) as raised:
                relay_stream(build_request(client), api, [encode_event(api, event)])
            assert get_meaning(raised.value) == expected


@pytest.mark.parametrize(
    "body",
    [[{"error": {"message": "the cause"}}], {"object": "error", "message": "the cause"}],
)
def test_nonstandard_error_body_reaches_the_client_in_an_envelope(body):
    data = json.dumps(body).encode()
    assert registry.parse_error_message(data) == "the cause"
    failure = Failure("status", "", 400, data)
    encoded = registry.get_dialect("chat").encode_failure(failure, RequestError(""))
    assert json.loads(encoded)["error"]["message"] == "the cause"


def test_failed_response_event_keeps_the_code():
    encoded = registry.get_dialect("responses").encode_error_event(
        RequestError("too long", code=CONTEXT_CODE)
    )
    assert parse_events(encoded)[-1]["response"]["error"]["code"] == CONTEXT_CODE
