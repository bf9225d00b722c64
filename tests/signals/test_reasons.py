"""The ledger keeps every request's reasons, so no signal may quote a user or a model in them."""

import pytest

from tests.signals.drafts import build_request, run_gate
from tierwise.core.commands import Failure
from tierwise.core.response import ModelResponse, ToolCall
from tierwise.signals.base import SIGNAL_NAMES

SIGNALS = [
    *({"type": name} for name in ("evidence", "execution", "logprob", "monitor")),
    *({"type": name} for name in ("classifier", "stencil", "ungated", "verbal", "vote")),
    {"type": "calibrated", "signal": "evidence", "knots": [[0, 0], [1, 1]]},
    {"type": "combine", "signals": ["verbal", "monitor", "evidence"]},
    {"type": "evidence", "rules": False, "judge": "large"},
    {"type": "free_gate", "pin": "qwen2.5-1.5b"},
    {"type": "monitor", "method": "logprob"},
    {"type": "router", "signals": ["stencil", "evidence"], "fit": {"bias": 0}},
]
SCHEMA = {"properties": {"city": {"enum": ["secret"], "description": "secret"}}}
TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "secret", "parameters": SCHEMA},
}
REQUESTS = [
    build_request("The secret is 7171. What is it?\n>>> secret()\n7171"),
    build_request("The secret?", tools=[TOOL]),
    build_request(
        "The secret?", response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    ),
]
DRAFTS = [
    ModelResponse("The secret is 7171 or 71717 [secret 7].\nCONFIDENCE: secret", logprobs=(-0.1,)),
    ModelResponse('{"secret": 7171, "city": "secrets"}'),
    ModelResponse("Answer: 7171"),
    ModelResponse(tool_calls=(ToolCall("f", '{"city": "secrets", "secret": 7171}'),)),
    ModelResponse(tool_calls=(ToolCall("secret", "{}"),)),
]
CHECKS = [
    '{"reason": "secret", "probability": 0.5, "grounding": "secret"}',
    "secret 7171",
    Failure("status", "it answered 400: secret 7171", 400),
]


def test_cases_cover_every_signal():
    assert {signal["type"] for signal in SIGNALS} == set(SIGNAL_NAMES)


@pytest.mark.parametrize(
    "signal", [*SIGNALS, {"type": "decider"}], ids=lambda signal: signal["type"]
)
def test_reasons_quote_no_request_draft_or_check(signal):
    attempts = [
        run_gate(signal, draft, *[check] * 20, request=request)[0]
        for request in REQUESTS
        for draft in DRAFTS
        for check in CHECKS
    ]
    scores = [attempt.score for attempt in attempts if attempt.score]
    reasons = " ".join(reason for score in scores for reason in score.reasons)
    assert scores
    assert bool(reasons) == (signal["type"] != "ungated")  # it performs no check to explain
    assert "secret" not in reasons and "7171" not in reasons
