import pytest

from tests.signals.drafts import build_request, run_gate
from tierwise.core.commands import Call
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.signals.verbal import INSTRUCTION, Verbal


@pytest.mark.parametrize(
    ("ending", "value"),
    [
        ("\nCONFIDENCE: 0.85", 0.85),
        ("\r\n\r\nConfidence: 85%\r\n", 0.85),
        ("\n**Confidence:** 85/100", 0.85),
        ("\n- confidence level = **8 out of 10**.", 0.8),
        ("\n### CONFIDENCE:\n85", 0.85),
        (" **CONFIDENCE: .5**", 0.5),
        ("\nCONFIDENCE: <0,9> (fairly sure)", 0.9),
        ("\nCONFIDENCE: 1", 1),
        ("\nCONFIDENCE: 1%", 0.01),
        ("\nCONFIDENCE: high", None),
        ("\nCONFIDENCE: 8.5", None),
        ("\nCONFIDENCE: 120%", None),
        ("\nCONFIDENCE: -0.9", None),
        ("\nCONFIDENCE: 0/0", None),
        ("\nCONFIDENCE: 0.9 or 0.1", None),
        ("", None),
    ],
)
def test_final_confidence_line_is_parsed_and_removed(ending, value):
    attempt, _ = run_gate("verbal", ModelResponse(f"It is 42.{ending}", body=b"{}"))
    assert attempt.score.value == value
    assert (attempt.outcome.response.text, attempt.outcome.response.body) == ("It is 42.", None)


@pytest.mark.parametrize(
    "draft",
    [
        "CONFIDENCE: 1",
        "CONFIDENCE: 0.9\nIt is 42.",
        "It is 42.\nCONFIDENCE: 0.2\nOr 43.\nCONFIDENCE: 1",
        "```\n42\nCONFIDENCE: 1\n```",
        "It is 42. CONFIDENCE 1",
        ModelResponse("It is 42.\nCONFID", finish="length", logprobs=(0.0,) * 5),
    ],
)
def test_unremovable_confidence_line_is_never_served(draft):
    lenient = {"type": "combine", "signals": ["verbal", "logprob"], "ignore_missing": True}
    request = build_request()
    request.max_tokens = 5
    draft = ModelResponse(draft, logprobs=(0.0,)) if isinstance(draft, str) else draft
    assert run_gate(lenient, draft, request=request, threshold=0)[0].reason == "check_failed"


def test_instruction_is_appended_to_last_message():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    assert run_gate("verbal", "42")[1][0].request.question == build_request().question + INSTRUCTION
    [call] = run_gate("verbal", "42", request=build_request([image]))[1]
    [message] = call.request.decode_field("messages")
    assert message["content"] == [image, {"type": "text", "text": INSTRUCTION}]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "add"}}]},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_instruction_is_omitted_for_tools_and_json(fields):
    request = build_request(**fields)
    attempt, [call] = run_gate("verbal", '{"n": 42}', request=request)
    assert call.request is request
    assert attempt.reason == "no_score"
    assert attempt.score.reasons[0].startswith("no confidence line is asked for")


def test_client_requested_confidence_line_is_parsed_and_kept():
    request = build_request("What is 6 times 7? End with `Confidence: N%`.")
    attempt, [call] = run_gate("verbal", "42\nConfidence: 70%", request=request)
    assert call.request is request
    assert (attempt.score.value, attempt.outcome.response.text) == (0.7, "42\nConfidence: 70%")


def test_request_without_user_message_is_unchanged():
    call = Call("small", Request.from_messages([]))
    assert Verbal().prepare_call(call, 0.5).request is call.request
