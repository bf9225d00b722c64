"""A request that cannot be audited goes to the last tier once, and is never stored."""

import pytest

from tests.dialects.vendors import APIS, VendorResponse
from tests.dialects.wire import build_request
from tests.proxy.privacy.request_fields import (
    HOSTED_WITH_CREDENTIALS,
    MCP_TOOL,
    OTHER_CREDENTIALS,
    SECRET,
    USER_MESSAGE,
    post_request,
)
from tests.support.scripted import ScriptedFailure
from tierwise.core.request import MAX_STORED_BYTES

WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
INLINE_TOOL = {
    "type": "tool_addition",
    "tool": {"type": "tool_definition", "definition": WEB_SEARCH},
}
APPROVAL = {"type": "mcp_approval_response", "approval_request_id": "a", "approve": True}
HOSTED = [
    *HOSTED_WITH_CREDENTIALS,
    *((api, {"tools": [{"type": "not_yet_invented"}]}) for api in APIS),
    *((api, {"plugins": [{"id": "web"}]}) for api in APIS),
    ("chat", {"tools": [{"type": "code_interpreter"}]}),
    ("chat", {"tools": [{"google_search": {}}]}),
    ("chat", {"web_search_options": {}}),
    ("chat", {"search_parameters": {}}),
    ("responses", {"input": [USER_MESSAGE, APPROVAL]}),
    ("messages", {"tools": [WEB_SEARCH]}),
    ("messages", {"tools": [{"type": "bash_code_execution_20270101", "name": "bash"}]}),
    ("messages", {"messages": [{"role": "user", "content": [INLINE_TOOL]}]}),
]


def assert_sent_once_and_not_stored(proxy, upstream, api, response):
    assert response.status_code == 200, response.text
    details = proxy.wait_for_details(response)
    assert [received.model for received in upstream.received] == [f"large-{api}"]
    assert (details.request.cheap, details.audit, details.texts) == (False, None, None)
    assert details.request.audit_probability == 0


@pytest.mark.parametrize(("api", "fields"), HOSTED + OTHER_CREDENTIALS)
def test_only_last_tier_is_called(proxy, upstream, api, fields):
    response = post_request(proxy, api, api, **fields)
    assert_sent_once_and_not_stored(proxy, upstream, api, response)
    assert fields.items() <= upstream.received[0].body.items()


@pytest.mark.parametrize(("api", "fields"), HOSTED_WITH_CREDENTIALS + OTHER_CREDENTIALS)
def test_observe_mode_makes_no_shadow_draft_and_stores_no_credentials(proxy, upstream, api, fields):
    response = post_request(proxy, api, f"{api}-observe", **fields)
    assert_sent_once_and_not_stored(proxy, upstream, api, response)
    files = [path for path in proxy.directory.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_hosted_tool_request_is_not_retried(proxy, upstream, api, stream):
    upstream.set_script(f"large-{api}", ScriptedFailure(500))
    assert post_request(proxy, api, api, tools=[MCP_TOOL], stream=stream).status_code >= 500
    assert len(upstream.received) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_only_failed_hosted_tool_request_disables_client_retries(proxy, upstream, api, stream):
    # A success follows each failure, so that the model's circuit breaker stays closed.
    for fields, expected_header in (({"tools": [MCP_TOOL]}, "false"), ({}, None)):
        upstream.set_script(f"large-{api}", ScriptedFailure(500, headers={"retry-after": "0"}))
        response = post_request(proxy, api, f"large-{api}", stream=stream, **fields)
        assert response.status_code == 500
        assert response.headers.get("x-should-retry") == expected_header
        upstream.set_script(f"large-{api}", VendorResponse())
        post_request(proxy, api, f"large-{api}").raise_for_status()


def test_oversized_request_is_not_drafted_or_stored(proxy, upstream):
    text = "東" * (MAX_STORED_BYTES // 3 + 1)  # the character count is far below the limit
    messages = [{"role": "user", "content": text}]
    response = post_request(proxy, "chat", "chat", messages=messages)
    assert response.headers["x-tierwise-reason"] == "unauditable"
    assert_sent_once_and_not_stored(proxy, upstream, "chat", response)
    response = post_request(proxy, "chat", "chat-observe", messages=messages)
    assert proxy.wait_for_details(response).texts is None


def test_request_unsupported_by_reference_is_not_drafted(proxy, upstream):
    response = post_request(proxy, "chat", "foreign-reference", seed=1)
    assert response.headers["x-tierwise-reason"] == "unauditable"
    assert_sent_once_and_not_stored(proxy, upstream, "chat", response)
    response = post_request(proxy, "chat", "foreign-reference")
    assert proxy.wait_for_details(response).request.reason == "accepted"


def test_million_token_prompt_is_auditable():
    assert build_request("responses", input="word " * 1_000_000).is_auditable


def test_byte_limit_includes_tests_extension():
    assert not build_request("chat", tierwise={"tests": "#" * MAX_STORED_BYTES}).is_auditable


SCHEMA = {"type": "object", "properties": {"headers": {"type": "string"}, "api_key": {"enum": [1]}}}
FUNCTION = {"name": "send_http", "parameters": SCHEMA}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"tools": [{"type": "function", "function": FUNCTION}, {"function": FUNCTION}]}),
        ("chat", {"tools": [{"type": "custom", "custom": {"name": "f"}}], "plugins": []}),
        ("chat", {"guided_json": SCHEMA, "web_search_options": None, "headers": None}),
        ("responses", {"tools": [{"type": "function", **FUNCTION}, {"type": "apply_patch"}]}),
        ("responses", {"tools": [{"type": "tool_search", "execution": "client"}]}),
        ("responses", {"input": '{"authorization": "is a word in the prompt"}'}),
        ("messages", {"tools": [{"name": "f", "input_schema": SCHEMA}], "mcp_servers": []}),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
    ],
)
def test_client_run_tools_and_schemas_stay_auditable(api, fields):
    assert build_request(api, **fields).is_auditable
