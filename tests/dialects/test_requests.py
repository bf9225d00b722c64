import json

import msgspec
import pytest

from tests.dialects.conversations import CONVERSATIONS, IMAGE_URL, SCHEMA
from tests.dialects.vendors import APIS, PAIRS
from tests.dialects.wire import build_request, build_upstream_body
from tierwise.core.errors import RequestError, UnsupportedFeatureError
from tierwise.dialects import registry


@pytest.mark.parametrize(("client", "api"), PAIRS)
def test_conversion_preserves_conversation(client, api):
    expected = json.dumps({**CONVERSATIONS[api], "model": "m"})
    if (client, api) == ("responses", "chat"):  # defaults that this client set explicitly
        expected = expected.replace(f'"{IMAGE_URL}"', f'"{IMAGE_URL}", "detail": "auto"')
        expected = expected.replace('"name": "output"', '"name": "output", "strict": false')
    assert build_upstream_body(build_request(client, **CONVERSATIONS[client]), api) == json.loads(
        expected
    )


@pytest.mark.parametrize("api", APIS)
def test_serialized_request_round_trips(api):
    request = build_request(
        api, {b"anthropic-beta": b"x", b"originator": b"y"}, **CONVERSATIONS[api]
    )
    headers = {name.encode(): value.encode() for name, value in request.headers.items()}
    reparsed = registry.get_dialect(api).parse_request(msgspec.json.encode(request.fields), headers)
    assert (reparsed.chat_fields, reparsed.constraints, reparsed.headers) == (
        request.chat_fields,
        request.constraints,
        request.headers,
    )


@pytest.mark.parametrize(("client", "api"), PAIRS)
def test_conversion_forwards_unknown_fields_and_strips_proxy_fields(client, api):
    body = build_upstream_body(
        build_request(client, top_k=7, api_key="k", tierwise={"group": "a"}), api
    )
    assert body["top_k"] == 7
    assert not body.keys() & {"api_key", "tierwise"}


def build_user_messages(*content):
    return [{"role": "user", "content": list(content)}]


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
UNSUPPORTED_CASES = [
    ("chat", "messages", {"n": 2}, "'n'"),
    ("chat", "messages", {"seed": 1}, "'seed'"),
    ("chat", "messages", {"response_format": {"type": "json_object"}}, "json_object"),
    ("chat", "messages", {"messages": build_user_messages({"type": "input_audio"})}, "input_audio"),
    ("chat", "responses", {"stop": "x"}, "'stop'"),
    ("chat", "responses", {"logprobs": True}, "'logprobs'"),
    ("chat", "responses", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
    ("responses", "chat", {"previous_response_id": "resp_1"}, "previous_response_id"),
    ("responses", "chat", {"store": True}, "'store'"),
    ("responses", "chat", {"tools": [{"type": "web_search"}]}, "web_search"),
    ("responses", "messages", {"conversation": "conv_1"}, "'conversation'"),
    ("responses", "messages", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
    (
        "responses",
        "chat",
        {"input": build_user_messages({"type": "input_file", "file_id": "a"})},
        "uploaded",
    ),
    ("messages", "chat", {"tools": [SEARCH]}, "web_search_20250305"),
    ("messages", "chat", {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ("messages", "chat", {"context_management": {"edits": [{"type": "compact_1"}]}}, "compact_1"),
    ("messages", "chat", {"messages": [{"role": "assistant", "content": "{"}]}, "prefill"),
    ("messages", "responses", {"stop_sequences": ["x"]}, "'stop'"),
    (
        "messages",
        "responses",
        {"messages": build_user_messages({"type": "search_result"})},
        "search_result",
    ),
]


@pytest.mark.parametrize(("client", "api", "fields", "expected_name"), UNSUPPORTED_CASES)
def test_error_names_unsupported_feature(client, api, fields, expected_name):
    request = build_request(client, **fields)
    with pytest.raises(UnsupportedFeatureError, match=expected_name):
        build_upstream_body(request, api)
    assert fields.items() <= build_upstream_body(request, client).items()


def test_conversion_drops_default_valued_fields():
    default_fields = {"n": 1, "logprobs": False, "presence_penalty": 0, "stop": None, "seed": None}
    assert build_upstream_body(build_request("chat", **default_fields), "messages").keys() == {
        "model",
        "messages",
        "max_tokens",
    }


def test_zero_seed_counts_as_active():
    with pytest.raises(UnsupportedFeatureError, match="seed"):
        build_upstream_body(build_request("chat", seed=0), "messages")


@pytest.mark.parametrize("purpose", ["draft", "check", "reference"])
@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"web_search_options": {}}),
        ("responses", {"tools": [{"type": "mcp"}]}),
        ("responses", {"conversation": "conv_1"}),
        ("messages", {"tools": [SEARCH]}),
    ],
)
def test_side_effects_require_answer_purpose(api, fields, purpose):
    with pytest.raises(UnsupportedFeatureError, match="Only the final answer"):
        build_upstream_body(build_request(api, **fields), api, purpose)


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_empty_web_search_options_count_as_active(api):
    with pytest.raises(UnsupportedFeatureError, match="web_search_options"):
        build_upstream_body(build_request("chat", web_search_options={}), api)


def test_reference_call_disables_store():
    request = build_request("responses", store=True, metadata={"a": "b"})
    assert build_upstream_body(request, "responses", "reference") == {
        "model": "m",
        "input": "Hi",
        "store": False,
    }


def test_tool_result_image_follows_all_tool_messages():
    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [image]},
        {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": True},
    ]
    turns = [*CONVERSATIONS["messages"]["messages"][:2], *build_user_messages(*results)]
    *_, first, second, image_message = build_upstream_body(
        build_request("messages", messages=turns), "chat"
    )["messages"]
    assert (first["tool_call_id"], second["content"]) == ("a", "The tool failed:\nno")
    assert image_message["content"] == [
        {"type": "image_url", "image_url": {"url": image["source"]["url"]}}
    ]


def test_namespaced_and_free_text_tools_become_functions():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {
            "type": "namespace",
            "name": "sky",
            "tools": [{"type": "function", "name": "now", "parameters": SCHEMA}],
        },
    ]
    history = [{"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+x"}]
    body = build_upstream_body(build_request("responses", tools=tools, input=history), "chat")
    patch, now = (tool["function"] for tool in body["tools"])
    assert "start: PATCH" in patch["description"]
    assert now == {"name": "sky__now", "parameters": SCHEMA}
    assert body["messages"][0]["tool_calls"][0]["function"]["arguments"] == '{"input":"+x"}'


def test_target_applies_token_limit_and_omit():
    request = build_request("messages", max_tokens=32000, output_config={"effort": "max"})
    assert build_upstream_body(request, "chat")["reasoning_effort"] == "high"
    body = build_upstream_body(request, "chat", max_output_tokens=50, omit=("reasoning_effort",))
    assert (body["max_tokens"], "reasoning_effort" in body) == (50, False)


@pytest.mark.parametrize(
    ("api", "fields", "expected_name"),
    [
        ("messages", {"max_tokens": None}, "max_tokens"),
        ("messages", {"messages": []}, "messages"),
        ("messages", {"system": 5}, "system"),
        ("responses", {"input": None}, "input"),
        ("responses", {"input": [{"type": "function_call", "arguments": {}}]}, "input"),
        ("responses", {"background": True}, "background"),
    ],
)
def test_invalid_request_error_names_field(api, fields, expected_name):
    with pytest.raises(RequestError) as raised:
        build_request(api, **fields)
    assert (raised.value.status, raised.value.param) == (400, expected_name)


def test_stored_reference_without_input_has_chat_view():
    request = build_request("responses", input=None, previous_response_id="resp_1")
    assert (len(request.messages), request.question) == (1, "")


@pytest.mark.parametrize(("client", "stored"), [("responses", None), ("messages", False)])
def test_rewritten_prompt_keeps_client_store_default(client, stored):
    assert (
        build_upstream_body(build_request(client).replace_fields(temperature=1), "responses").get(
            "store"
        )
        is stored
    )
