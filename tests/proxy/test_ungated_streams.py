"""An ungated tier streams live, and escalates only before its first token."""

import pytest

from tests.api.clients.sdks import TOOLS, send_request
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import (
    ScriptedFailure,
    ScriptedResponse,
    ScriptedStream,
    ScriptedUpstream,
    build_chunk,
)

QUESTION = [{"role": "user", "content": "Tell me a story."}]
APIS = ["chat", "responses", "messages"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ScriptedUpstream() as upstream:
        models = {name: upstream.build_model(name) for name in ("small", "large")}
        route = build_gated_route(0, "ungated", audit={"rate": 1}, on_breach="alert")
        config = {"models": models, "routes": {"auto": route}}
        with Proxy(tmp_path_factory.mktemp("ungated"), config) as proxy:
            yield upstream, proxy


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS["chat"]}])
def test_first_token_arrives_before_response_ends(servers, fields):
    upstream, proxy = servers
    upstream.set_script("small", ScriptedStream(build_chunk({"content": "Once"}), 600))
    create = proxy.openai.chat.completions.create
    with create(model="auto", messages=QUESTION, stream=True, **fields) as chunks:
        assert next(filter(None, (chunk.choices[0].delta.content for chunk in chunks))) == "Once"
        assert chunks.response.headers["x-tierwise-tier"] == "small"


@pytest.mark.parametrize("api", APIS)
def test_complete_stream_is_audited(servers, api):
    upstream, proxy = servers
    first, last = build_chunk({"content": "Once"}), build_chunk({"content": " more"}, "stop")
    upstream.set_script("small", ScriptedStream(first, 0.05, last, "[DONE]"))
    upstream.set_script("large", ScriptedResponse("Once more"))
    response = send_request(proxy, api, "auto", stream=True)
    assert (response.text, response.route) == ("Once more", ("small", "accepted"))
    assert proxy.wait_for_details(response.headers["x-tierwise-id"]).audit.result == "agree"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (ScriptedFailure(400), "draft_failed"),
        (ScriptedStream(build_chunk({"role": "assistant"}), 0.05), "draft_failed"),
        (ScriptedStream(build_chunk({"refusal": "No."}), 600), "refused"),
        (ScriptedStream(build_chunk({"role": "assistant"}, "stop"), "[DONE]"), "empty"),
    ],
)
def test_failure_before_first_token_escalates(servers, script, reason):
    upstream, proxy = servers
    upstream.set_script("small", script)
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {}}
    upstream.set_script("large", ScriptedResponse("Once more", usage=usage))
    response = send_request(proxy, "chat", "auto", stream=True)
    assert (response.text, response.route) == ("Once more", ("large", reason))
