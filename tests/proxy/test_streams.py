import json
import socket
import sys

import openai
import pytest

from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.scripted import (
    LOW_LOGPROB,
    ScriptedFailure,
    ScriptedResponse,
    ScriptedStream,
    build_chunk,
)

QUESTION = [{"role": "user", "content": "Tell me a story."}]


def create_stream(proxy, model="large", **fields):
    create = proxy.openai.chat.completions.create
    return create(model=model, messages=QUESTION, stream=True, **fields)


def join_text(chunks):
    return "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)


def test_last_tier_streams_live_and_disconnect_cancels_call(proxy, upstream):
    upstream.set_script("small", ScriptedResponse(logprob=LOW_LOGPROB))
    upstream.set_script("large", ScriptedStream(build_chunk({"content": "Once upon a time"}), 600))
    with create_stream(proxy, "auto") as chunks:
        assert next(chunks).choices[0].delta.content == "Once upon a time"
    wait_until(lambda: upstream.get_requests("large")[0].cancelled)

    entry = proxy.wait_for_details(chunks.response).request
    draft_call, last_call = entry.story.calls
    assert (entry.ending, entry.estimated, entry.audit_probability) == ("cancelled", True, 0)
    assert (draft_call.usage.estimated, last_call.usage.estimated) == (False, True)
    assert last_call.usage.completion == 4
    assert entry.cost_usd == draft_call.cost_usd + last_call.cost_usd > draft_call.cost_usd > 0


@pytest.mark.parametrize("streamed", [False, True])
def test_disconnect_during_draft_does_not_escalate(proxy, upstream, streamed):
    upstream.set_script("small", ScriptedResponse(delay_s=600))
    cancelled_count = proxy.get_metric(
        "tierwise_unanswered_total", route="auto", ending="cancelled"
    )
    failure_count = proxy.get_metric(
        "tierwise_upstream_calls_total", model="small", result="failed"
    )
    body = json.dumps({"model": "auto", "messages": QUESTION, "stream": streamed})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", proxy.port)) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: upstream.received)
    wait_until(lambda: upstream.received[0].cancelled)
    proxy.wait_for_status(lambda status: status["cancelled"] == cancelled_count + 1)
    assert not upstream.get_requests("large")
    assert (
        proxy.get_metric("tierwise_upstream_calls_total", model="small", result="failed")
        == failure_count
    )


def test_incomplete_stream_fails_and_is_not_audited(proxy, upstream):
    upstream.set_script("small", ScriptedResponse(logprob=LOW_LOGPROB))
    upstream.set_script(
        "large", ScriptedStream(build_chunk({"content": "Once"}), build_chunk({"content": " upon"}))
    )
    chunks = create_stream(proxy, "audited")
    with pytest.raises(openai.APIError, match="ended before the answer did"):
        list(chunks)
    details = proxy.wait_for_details(chunks.response)
    assert (details.request.ending, details.audit) == ("failed", None)


def test_incomplete_draft_stream_escalates(proxy, upstream):
    upstream.set_script(
        "small", ScriptedStream(build_chunk({"content": "Once"}), build_chunk({"content": " upon"}))
    )
    upstream.set_script("large", ScriptedResponse("The end"))
    assert join_text(create_stream(proxy, "auto")) == "The end"


def test_timeout_after_first_token_is_not_retried(proxy, upstream):
    upstream.set_script("slow", ScriptedStream(build_chunk({"content": "Once"}), 600))
    chunks = create_stream(proxy, "slow")
    assert next(chunks).choices[0].delta.content == "Once"
    with pytest.raises(openai.APIError, match="did not answer in time"):
        list(chunks)
    assert len(upstream.received) == 1


def test_failure_before_first_token_is_retried(proxy, upstream):
    upstream.set_script("large", ScriptedStream(), ScriptedResponse("Once"))
    assert join_text(create_stream(proxy)) == "Once"
    upstream.set_script("large", ScriptedFailure(503), ScriptedResponse("Twice"))
    assert join_text(create_stream(proxy)) == "Twice"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_is_independent_of_chunk_boundaries(proxy, upstream, ending):
    text = "東京🙂\u2028\x85"
    events = [
        json.dumps(c, ensure_ascii=False)
        for c in (build_chunk({"content": text}), build_chunk({}, "stop"))
    ]
    sse_text = "".join(
        f": hello{ending}data:{data}{ending}{ending}" for data in [*events, "[DONE]"]
    )
    upstream.set_script(
        "large", ScriptedStream(*(x for byte in sse_text.encode() for x in (bytes([byte]), 0.001)))
    )
    assert join_text(create_stream(proxy)) == text


def test_tool_calls_with_same_index_stay_separate(proxy, upstream):
    def build_call_chunk(arguments, **head):
        function = {"arguments": arguments, **({"name": "add"} if head else {})}
        return build_chunk({"tool_calls": [{"index": 0, "function": function, **head}]})

    first, second = ({"id": name, "type": "function"} for name in ("a", "b"))
    parts = [
        build_call_chunk('{"n":', **first),
        build_call_chunk("1}"),
        build_call_chunk('{"n":', **second),
        build_call_chunk("2}"),
    ]
    upstream.set_script(
        "large",
        ScriptedStream(build_chunk({"role": "assistant"}), *parts, build_chunk({}, "tool_calls")),
    )
    with proxy.openai.chat.completions.stream(model="large", messages=QUESTION) as events:
        calls = events.get_final_completion().choices[0].message.tool_calls
    assert [(c.id, json.loads(c.function.arguments)["n"]) for c in calls] == [("a", 1), ("b", 2)]


@pytest.mark.parametrize("model", ["auto", "large"])
def test_usage_is_streamed_on_request_and_always_billed(proxy, model):
    chunks = create_stream(proxy, model)
    assert not any(c.usage for c in chunks)
    assert proxy.wait_for_details(chunks.response).request.prompt_tokens == 100
    *_, last = create_stream(proxy, model, stream_options={"include_usage": True})
    assert (last.choices, last.usage.prompt_tokens) == ([], 100)


@pytest.mark.parametrize("logprob", [-0.01, LOW_LOGPROB])
def test_streaming_preserves_decision_cost_and_audit_probability(proxy, upstream, logprob):
    upstream.set_script("small", ScriptedResponse("It is four", logprob))
    entries = [
        proxy.wait_for_details(proxy.post(model="audited", stream=s)).request for s in (False, True)
    ]
    outcomes = [(e.tier, e.reason, e.score, e.cost_usd, e.audit_probability) for e in entries]
    assert outcomes[0] == outcomes[1]


def test_buffered_stream_sends_keep_alive_and_error_event(upstream, tmp_path):
    short_keep_alive = "from tierwise.api import responder; responder.KEEP_ALIVE_S = 0.05; "
    command = [sys.executable, "-c", f"{short_keep_alive}from tierwise.cli import main; main()"]
    models = {name: upstream.build_model(name, retries=0) for name in ("small", "large")}
    upstream.set_script(
        "small",
        ScriptedResponse("Once", delay_s=1),
        ScriptedResponse(logprob=LOW_LOGPROB, delay_s=1),
    )
    upstream.set_script("large", ScriptedFailure(400, "too long"))
    with Proxy(
        tmp_path, {"models": models, "routes": {"auto": build_gated_route()}}, command=command
    ) as proxy:
        chunks = create_stream(proxy, "auto")
        header_names = [name for name in chunks.response.headers if "tierwise" in name]
        assert header_names == ["x-tierwise-workload", "x-tierwise-id"]
        assert join_text(chunks) == "Once"
        with pytest.raises(openai.APIError, match="too long"):
            list(create_stream(proxy, "auto"))
