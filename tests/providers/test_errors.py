"""A permanent error inside a 200 response, through a real proxy."""

import pytest
from aiohttp import web

from tests.dialects.vendors import APIS
from tests.dialects.wire import QUESTIONS
from tests.support.proxy import Proxy
from tests.support.scripted import ScriptedStream, ScriptedUpstream
from tierwise.dialects.registry import get_dialect

ERROR_BODY = {"error": {"code": "context_length_exceeded", "message": "The prompt is too long."}}


def send_error(received):
    if received.body.get("stream"):
        return ScriptedStream(ERROR_BODY)
    return web.json_response([ERROR_BODY])


@pytest.fixture(scope="module")
def upstream():
    with ScriptedUpstream() as upstream:
        upstream.set_script("large", send_error)
        yield upstream


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, upstream):
    config = {"models": {"large": upstream.build_model("large")}}
    with Proxy(tmp_path_factory.mktemp("errors"), config) as proxy:
        yield proxy


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_permanent_error_keeps_its_meaning_and_is_not_retried(proxy, upstream, api, stream):
    upstream.received.clear()
    body = {"model": "large", "stream": stream, **QUESTIONS[api]}
    response = proxy.http.post(f"/v1{get_dialect(api).path}", json=body)
    error = response.json()["error"]
    assert (response.status_code, len(upstream.received)) == (400, 1)
    assert "The prompt is too long." in error["message"]
    assert error["type"] == "invalid_request_error"
    assert error.get("code") == (None if api == "messages" else "context_length_exceeded")
