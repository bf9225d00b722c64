import math

import openai
import pytest

from tests.support.scripted import HIGH_LOGPROB, LOW_LOGPROB, ScriptedFailure, ScriptedResponse

QUESTION = [{"role": "user", "content": "What is 2 + 2?"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

with_both_stream_modes = pytest.mark.parametrize(
    "stream", [False, True], ids=["buffered", "streamed"]
)


def create_completion(proxy, stream=False, model="auto", **fields):
    """Return the completion as the SDK assembles it, and the response headers."""
    fields = {"model": model, "messages": QUESTION, **fields}
    response = proxy.openai.chat.completions.with_raw_response.create(stream=stream, **fields)
    if not stream:
        return response.parse(), response.headers
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in response.parse():
        state.handle_chunk(chunk)
    return state.current_completion_snapshot, response.headers


@with_both_stream_modes
def test_high_score_draft_is_served(proxy, upstream, stream):
    upstream.set_script("small", ScriptedResponse("It is four", HIGH_LOGPROB))
    completion, headers = create_completion(proxy, stream)
    assert completion.choices[0].message.content == "It is four"
    assert completion.choices[0].logprobs is None
    assert (completion.model, headers["x-tierwise-tier"]) == ("small", "small")
    assert headers["x-tierwise-reason"] == "accepted"
    assert float(headers["x-tierwise-score"]) == pytest.approx(math.exp(HIGH_LOGPROB))
    assert not upstream.get_requests("large")


@with_both_stream_modes
def test_low_score_draft_escalates(proxy, upstream, stream):
    upstream.set_script("small", ScriptedResponse("five", LOW_LOGPROB))
    upstream.set_script("large", ScriptedResponse("It is four"))
    completion, headers = create_completion(proxy, stream)
    assert (completion.choices[0].message.content, completion.model) == ("It is four", "large")
    assert headers["x-tierwise-reason"] == "low_score"
    assert float(headers["x-tierwise-score"]) == pytest.approx(math.exp(LOW_LOGPROB))
    (call,) = upstream.get_requests("large")
    assert "logprobs" not in call.body
    assert call.body.get("stream", False) == stream


@pytest.mark.parametrize(
    ("draft", "reason"),
    [
        (ScriptedResponse(logprob=None), "no_score"),
        (ScriptedResponse(""), "empty"),
        (ScriptedResponse("  \n"), "empty"),
        (ScriptedResponse(finish="length"), "truncated"),
        (ScriptedResponse(finish="something new"), "truncated"),
        (ScriptedResponse(finish="content_filter"), "refused"),
        (ScriptedResponse(None, message={"refusal": "No."}), "refused"),
        (ScriptedResponse(extra={"error": {"message": "inside a 200"}}), "draft_failed"),
        (ScriptedFailure(400), "draft_failed"),
        (ScriptedFailure(500), "draft_failed"),
    ],
)
def test_invalid_draft_escalates(proxy, upstream, draft, reason):
    upstream.set_script("small", draft)
    _, headers = create_completion(proxy)
    assert (headers["x-tierwise-tier"], headers["x-tierwise-reason"]) == ("large", reason)


@with_both_stream_modes
def test_draft_truncated_by_client_limit_is_served(proxy, upstream, stream):
    upstream.set_script("small", ScriptedResponse("one two three four five", finish="length"))
    completion, headers = create_completion(proxy, stream, max_tokens=5)
    assert headers["x-tierwise-tier"] == "small"
    assert completion.choices[0].finish_reason == "length"


@pytest.mark.parametrize(("middle", "tier"), [(-0.5, "middle"), (LOW_LOGPROB, "large")])
def test_tiers_are_tried_in_order(proxy, upstream, middle, tier):
    upstream.set_script("small", ScriptedResponse(logprob=-0.5))
    upstream.set_script("middle", ScriptedResponse(logprob=middle))
    _, headers = create_completion(proxy, model="three")
    assert headers["x-tierwise-tier"] == tier
    assert float(headers["x-tierwise-score"]) == pytest.approx(math.exp(middle))


def test_free_gate_limits_draft_to_longest_acceptable_length(proxy, upstream):
    _, headers = create_completion(proxy, model="free")
    logit = (
        -0.187077
        - 1.520137 * (1 - 575.292) / 260.330
        + 0.919003 * (HIGH_LOGPROB + 0.118859) / 0.063121
    )
    assert float(headers["x-tierwise-score"]) == pytest.approx(1 / (1 + math.exp(-logit)))
    max_draft_tokens = 575.292 + (-0.187077 + 0.919003 * 0.118859 / 0.063121) * 260.330 / 1.520137
    assert upstream.get_requests("small")[0].body["max_tokens"] == math.floor(max_draft_tokens) + 1


def test_draft_truncated_by_gate_limit_escalates_with_client_limit(proxy, upstream):
    upstream.set_script("small", ScriptedResponse(finish="length"))
    _, headers = create_completion(proxy, model="free", max_tokens=5000)
    assert headers["x-tierwise-reason"] == "truncated"
    assert upstream.get_requests("large")[0].body["max_tokens"] == 5000


@with_both_stream_modes
def test_requested_logprobs_are_returned(proxy, stream):
    completion, _ = create_completion(proxy, stream, logprobs=True)
    assert [token.logprob for token in completion.choices[0].logprobs.content] == [HIGH_LOGPROB]


@with_both_stream_modes
@pytest.mark.parametrize("logprob", [HIGH_LOGPROB, LOW_LOGPROB])
def test_multiple_choices_are_returned(proxy, upstream, stream, logprob):
    upstream.set_script("small", ScriptedResponse(logprob=logprob))
    completion, _ = create_completion(proxy, stream, n=3)
    assert [choice.message.content for choice in completion.choices] == ["4"] * 3


@with_both_stream_modes
def test_tool_calls_are_returned_complete(proxy, upstream, stream):
    calls = (("add", '{"a": 1}'), ("add", '{"a": 2}'))
    upstream.set_script("small", ScriptedResponse(None, calls=calls))
    upstream.set_script("large", ScriptedResponse(None, calls=calls))
    completion, headers = create_completion(proxy, stream, tools=TOOLS)
    tool_calls = completion.choices[0].message.tool_calls
    assert tuple((call.function.name, call.function.arguments) for call in tool_calls) == calls
    assert headers["x-tierwise-reason"] == "no_score"


def test_text_response_is_gated_when_tools_are_offered(proxy):
    _, headers = create_completion(proxy, tools=TOOLS)
    assert headers["x-tierwise-tier"] == "small"


@with_both_stream_modes
@pytest.mark.parametrize("logprob", [HIGH_LOGPROB, LOW_LOGPROB])
def test_unknown_fields_images_and_formats_pass_through(proxy, upstream, stream, logprob):
    response_fields = {"message": {"reasoning_content": "hm"}, "extra": {"novel": {"a": [1]}}}
    upstream.set_script("small", ScriptedResponse("{}", logprob, **response_fields))
    upstream.set_script("large", ScriptedResponse("{}", **response_fields))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    request_fields = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "What?"}, image]}],
        "response_format": {"type": "json_object"},
    }
    completion, _ = create_completion(proxy, stream, extra_body={"top_k": 7}, **request_fields)
    assert completion.novel == {"a": [1]}
    assert completion.choices[0].message.reasoning_content == "hm"
    for received in upstream.received:
        assert (request_fields | {"top_k": 7}).items() <= received.body.items()


def test_request_cannot_override_upstream_url_or_key(proxy, upstream):
    private_fields = {
        "api_base": f"{upstream.url}/other",
        "api_key": "x",
        "tierwise": {"group": "a"},
    }
    assert proxy.post(**private_fields).status_code == 200
    (received,) = upstream.received
    assert not private_fields.keys() & received.body.keys()
    assert received.request.path == "/v1/chat/completions"
    assert "authorization" not in received.request.headers


def test_model_name_routes_directly(proxy, upstream):
    _, headers = create_completion(proxy, model="middle")
    assert (headers["x-tierwise-tier"], headers["x-tierwise-reason"]) == ("middle", "direct")
    assert [received.model for received in upstream.received] == ["middle"]


def test_models_are_listed_and_unknown_model_gets_404(proxy):
    assert {"auto", "small", "large"} <= {model.id for model in proxy.openai.models.list()}
    assert proxy.openai.models.retrieve("auto").id == "auto"
    with pytest.raises(openai.NotFoundError) as raised:
        create_completion(proxy, model="gpt-9")
    assert raised.value.code == "model_not_found"


@pytest.mark.parametrize("model", ["auto", "audited"])
@pytest.mark.parametrize("logprob", [HIGH_LOGPROB, LOW_LOGPROB])
def test_long_prompt_reaches_tiers_and_audit_unchanged(proxy, upstream, model, logprob):
    question = 'A "long" café\n' * 20_000
    upstream.set_script("small", ScriptedResponse(logprob=logprob))
    proxy.wait_for_details(proxy.post(question, model, temperature=0.5))
    assert len(upstream.received) == 1 + (model == "audited" or logprob == LOW_LOGPROB)
    assert all((s.question, s.body["temperature"]) == (question, 0.5) for s in upstream.received)
