"""Runs a gate on scripted drafts."""

from tierwise.core.commands import Failure, Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.cascade import Gate, try_tier
from tierwise.tiers.base import read_gate_settings


def build_request(question="What is 6 times 7?", **fields):
    return Request.from_messages([{"role": "user", "content": question}], **fields)


def run_gate(signal, *responses, request=None, threshold=0.5):
    """Return the attempt and its calls. Each response is a str, `ModelResponse` or `Failure`."""
    calls = []

    def perform(call):
        response = responses[len(calls)]
        calls.append(call)
        if isinstance(response, Failure):
            return Outcome(failure=response)
        return Outcome(ModelResponse(response) if isinstance(response, str) else response)

    gate = Gate("small", read_gate_settings(signal), threshold)
    return run_flow(try_tier(gate, request or build_request()), perform), calls
