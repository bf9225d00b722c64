"""Which drafts escalate whatever their score, through the real proxy."""

import pytest
from aiohttp import web

from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import HIGH_LOGPROB, ScriptedResponse, ScriptedStream, ScriptedUpstream
from tierwise.core.commands import Call
from tierwise.core.request import Request
from tierwise.dialects.messages import response as messages_response
from tierwise.dialects.responses import response as responses_response
from tierwise.features.validity import get_invalid_reason

TOOLS = {"tools": [{"type": "function", "function": {"name": name}} for name in ("add", "sub")]}
ADD_CALL = [("add", "{}")]
ONLY_SUB = {"type": "function", "function": {"name": "sub"}}
ALLOW_SUB = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [ONLY_SUB]}}
CALL_JSON = '{"name": "add", "arguments": {"a": 1}}'
LEAKED_CALLS = [
    f"Let me check.\n<tool_call>\n{CALL_JSON}\n</tool_call>",
    f"[TOOL_CALLS][{CALL_JSON}]",
    f"<|python_tag|>{CALL_JSON}",
    '<\uff5cDSML\uff5cfunction_calls><\uff5cDSML\uff5cinvoke name="add">',
    "<\uff5ctool\u2581calls\u2581begin\uff5c>add",
    "<|channel|>commentary to=functions.add<|message|>{}<|call|>",
    "analysisWe add.assistantcommentary to=functions.add json{}",
    "<function=add><parameter=a>1</parameter></function>",
    "<|tool_calls_section_begin|>functions.add:0",
    '<minimax:tool_call><invoke name="add">',
    f"```json\n{CALL_JSON}\n```",
    "[add(a=1)]",
]
INVALID_DRAFTS = [
    (ScriptedResponse("4"), TOOLS | {"tool_choice": "required"}, "malformed"),
    (ScriptedResponse("4"), TOOLS | {"tool_choice": ONLY_SUB}, "malformed"),
    (
        ScriptedResponse("4"),
        {"functions": [{"name": "add"}], "function_call": {"name": "add"}},
        "malformed",
    ),
    (ScriptedResponse("Adding.", finish="tool_calls"), TOOLS, "malformed"),
    (ScriptedResponse(None, calls=ADD_CALL), TOOLS | {"tool_choice": ONLY_SUB}, "malformed"),
    (ScriptedResponse(None, calls=ADD_CALL), TOOLS | {"tool_choice": ALLOW_SUB}, "malformed"),
    (ScriptedResponse(None, calls=ADD_CALL), TOOLS | {"tool_choice": "none"}, "malformed"),
    (
        ScriptedResponse(None, calls=ADD_CALL * 2),
        TOOLS | {"parallel_tool_calls": False},
        "malformed",
    ),
    (ScriptedResponse(None, calls=[("mul", "{}")]), TOOLS, "malformed"),
    (ScriptedResponse(None, calls=ADD_CALL), {}, "malformed"),
    *[(ScriptedResponse(text), TOOLS, "malformed") for text in LEAKED_CALLS],
    (ScriptedResponse(LEAKED_CALLS[0]), {}, "malformed"),
    (ScriptedResponse("analysisIt is 4.assistantfinal4"), {}, "malformed"),
    (ScriptedResponse("<think>It may be 4"), {}, "empty"),
    (ScriptedResponse("<think>It may be 4", finish="length"), {"max_tokens": 4}, "empty"),
    (ScriptedResponse("\n<think>It is 4.</think>\n"), {}, "empty"),
    (ScriptedResponse("It is 4.\n</think>"), {}, "empty"),
    (ScriptedResponse("[THINK]It is 4."), {}, "empty"),
    (ScriptedResponse([{"type": "reasoning", "text": "It is 4."}], usage={}), {}, "empty"),
    (ScriptedResponse([{"type": "refusal", "refusal": "No."}]), {}, "refused"),
    (ScriptedResponse("4", finish="SAFETY"), {}, "refused"),
    (ScriptedResponse("4", finish="MAX_TOKENS"), {}, "truncated"),
    (ScriptedResponse("4", finish="abort"), {}, "truncated"),
]
VALID_DRAFTS = [
    *[
        (ScriptedResponse("4", finish=f), {})
        for f in ("STOP", "end_turn", "eos", "eos_token", "COMPLETE")
    ],
    (ScriptedResponse([{"type": "text", "text": "4"}]), {}),
    (ScriptedResponse("4", message={"refusal": "", "tool_calls": []}), TOOLS),
    (ScriptedResponse("4", message={"function_call": {"name": "", "arguments": ""}}), TOOLS),
    (ScriptedResponse("4", usage={"prompt_tokens": 100.0, "completion_tokens": 1.0}), {}),
    (ScriptedResponse("4"), TOOLS | {"tool_choice": "none"}),
    (ScriptedResponse("<think>2 + 2</think>4"), {}),
    (ScriptedResponse("Qwen writes `<tool_call>`, after a <think> block."), TOOLS),
    (ScriptedResponse('{"name": "Ada", "input": 1}'), TOOLS),
    (
        ScriptedResponse(LEAKED_CALLS[0]),
        {"messages": [{"role": "user", "content": "Use <tool_call> tags."}]},
    ),
    (
        ScriptedResponse(None, calls=ADD_CALL, finish="tool_use"),
        TOOLS | {"tool_choice": "required"},
    ),
    (ScriptedResponse(None, calls=[("sub", "")]), TOOLS | {"tool_choice": ONLY_SUB}),
]


@pytest.fixture(scope="module")
def server():
    with ScriptedUpstream() as scripted:
        yield scripted


@pytest.fixture(scope="module")
def validity_proxy(server, tmp_path_factory):
    models = {"small": server.build_model("small"), "large": server.build_model("large", 10)}
    config = {"models": models, "routes": {"auto": build_gated_route(audit={"rate": 1e-12})}}
    with Proxy(tmp_path_factory.mktemp("validity"), config) as proxy:
        yield proxy


def build_confident_step(draft, **choice_fields):
    def respond(received):
        text = draft.text if isinstance(draft.text, str) else "4"
        body = ScriptedResponse(**vars(draft) | {"text": text}).build_body(received)
        choice = body["choices"][0]
        choice["message"]["content"] = draft.text
        choice |= {
            "logprobs": {"content": [{"token": "4", "logprob": HIGH_LOGPROB}]},
            **choice_fields,
        }
        return web.json_response(body)

    return respond


def create_completion(proxy, stream, **fields):
    """Return the routing reason and the first choice's finish reason, text and call arguments."""
    fields = {"model": "auto", "messages": [{"role": "user", "content": "2 + 2?"}]} | fields
    response = proxy.openai.chat.completions.with_raw_response.create(stream=stream, **fields)
    choices = [chunk.choices[0] for chunk in (response.parse() if stream else [response.parse()])]
    messages = [choice.delta if stream else choice.message for choice in choices]
    text = "".join(message.content or "" for message in messages)
    arguments = [c.function.arguments for message in messages for c in message.tool_calls or ()]
    return response.headers["x-tierwise-reason"], choices[-1].finish_reason, text, arguments


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("draft", "fields", "expected_reason"), INVALID_DRAFTS)
def test_invalid_draft_escalates(server, validity_proxy, draft, fields, expected_reason, stream):
    server.set_script("small", build_confident_step(draft))
    server.set_script("large", ScriptedResponse("reference"))
    reason, _, text, _ = create_completion(validity_proxy, stream, **fields)
    assert (reason, text) == (expected_reason, "reference")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("draft", "fields"), VALID_DRAFTS)
def test_valid_draft_is_served_in_standard_form(server, validity_proxy, draft, fields, stream):
    server.set_script("small", build_confident_step(draft))
    expected_text = "4" if isinstance(draft.text, list) else draft.text or ""
    expected = ("tool_calls", "", ["{}"]) if draft.calls else ("stop", expected_text, [])
    assert create_completion(validity_proxy, stream, **fields) == ("accepted", *expected)


@pytest.mark.parametrize("stream", [False, True])
def test_null_finish_reason_is_complete_below_token_limit(server, validity_proxy, stream):
    server.set_script(
        "small", build_confident_step(ScriptedResponse("It is 4 indeed"), finish_reason=None)
    )
    server.set_script("large", ScriptedResponse("reference"))
    assert create_completion(validity_proxy, stream)[:2] == ("accepted", "stop")
    assert create_completion(validity_proxy, stream, max_tokens=4)[0] == "truncated"


def test_relayed_stream_has_standard_finish_reason(server, validity_proxy):
    server.set_script(
        "large",
        lambda received: ScriptedStream(
            *ScriptedResponse("4", finish="STOP").generate_chunks(received), "[DONE]"
        ),
    )
    assert create_completion(validity_proxy, True, model="large")[1:3] == ("stop", "4")


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (messages_response, b'{"content":[{"type":"text","text":"4"}],"stop_reason":null}'),
        (
            messages_response,
            b'{"content":[{"type":"text","text":"4","id":null}],"stop_reason":"stop"}',
        ),
        (
            responses_response,
            b'{"status":"COMPLETED","output":[{"type":"message",'
            b'"content":[{"type":"output_text","text":"4","refusal":null}]}]}',
        ),
    ],
)
def test_other_dialects_accept_nonstandard_spellings(dialect, body):
    response = dialect.parse_response(body, "issuer")
    assert (response.text, response.finish) == ("4", "stop")
    assert get_invalid_reason(response, Call("small", Request.from_messages([]))) is None
