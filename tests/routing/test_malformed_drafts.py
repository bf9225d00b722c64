from dataclasses import replace

import pytest

from tierwise.core.commands import Call, Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall
from tierwise.features.validity import get_invalid_reason
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.logprob import Logprob

FREE_TEXT = {"type": "custom", "custom": {"name": "f"}}
FUNCTION = {"type": "function", "function": {"name": "f"}}


def build_request(kind=None, choices=1):
    fields = {"response_format": {"type": kind}} if kind else {}
    request = Request.from_messages(
        [{"role": "user", "content": "Go."}], tools=[FUNCTION], **fields
    )
    return replace(request, choices=choices)


def build_confident_response(text="", *arguments, **fields):
    return ModelResponse(
        text, tuple(ToolCall("f", a) for a in arguments), logprobs=(0.0,), **fields
    )


@pytest.mark.parametrize(
    ("request_", "draft", "reason"),
    [
        (build_request(), build_confident_response("", "{}"), "accepted"),
        (build_request(), build_confident_response("", "{}", '{"a": '), "malformed"),
        (build_request(), build_confident_response("", "{'a': 1}"), "malformed"),
        (build_request("json_object"), build_confident_response(' {"a": 1}\n'), "accepted"),
        (build_request("json_object"), build_confident_response("Calling.", "{}"), "accepted"),
        (build_request("json_object"), build_confident_response('{"a": 1} Done!'), "malformed"),
        (build_request("json_schema"), build_confident_response("```json\n{}\n```"), "malformed"),
        (build_request("json_schema"), build_confident_response("[" * 100_000), "malformed"),
        (
            build_request().replace_fields(tools=[FREE_TEXT]),
            build_confident_response("", "ls -l"),
            "accepted",
        ),
        (build_request("text"), build_confident_response("Hello."), "accepted"),
        (
            build_request(choices=2),
            build_confident_response("Hello.", others=(build_confident_response("Hi."),)),
            "accepted",
        ),
        (build_request(choices=2), build_confident_response("Hello."), "too_few_choices"),
    ],
)
def test_draft_must_match_requested_format(request_, draft, reason):
    attempt = run_flow(
        try_tier(Gate("small", Logprob(), 0.5), request_), lambda call: Outcome(draft)
    )
    assert attempt.reason == reason


def test_fenced_reference_remains_comparable():
    call = Call("large", build_request("json_object"), "reference")
    assert get_invalid_reason(build_confident_response("```json\n{}\n```"), call) is None
