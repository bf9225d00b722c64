"""A scripted upstream that rejects what OpenAI's GPT-6 models reject, on both of its APIs."""

import json

from tests.dialects.vendors import VendorResponse, detect_api
from tests.support.scripted import ScriptedFailure

CHEAP_MODEL, STRONG_MODEL = "gpt-6-luna", "gpt-6.2-sol"
_COMMON_FIELDS = (
    "model stream stream_options tools tool_choice parallel_tool_calls temperature top_p store "
    "metadata user service_tier top_logprobs prompt_cache_key prompt_cache_retention"
)
_KNOWN_FIELDS = {
    "chat": f"{_COMMON_FIELDS} messages max_completion_tokens reasoning_effort response_format "
    "logprobs n seed stop verbosity".split(),
    "responses": f"{_COMMON_FIELDS} input instructions max_output_tokens reasoning text include "
    "previous_response_id truncation".split(),
}


def get_effort(body):
    return body.get("reasoning_effort") or body.get("reasoning", {}).get("effort") or "medium"


def has_logprobs_option(body):
    return bool(body.get("logprobs")) or "message.output_text.logprobs" in body.get("include", ())


def find_violation(api, body):
    """The name of the first rejected parameter, or None."""
    is_reasoning = get_effort(body) != "none"
    violations = {
        **{name: name not in _KNOWN_FIELDS[api] for name in body},
        "tools": api == "chat" and is_reasoning and bool(body.get("tools")),
        "temperature": is_reasoning and body.get("temperature", 1) != 1,
        "top_p": is_reasoning and "top_p" in body,
        "logprobs": is_reasoning and has_logprobs_option(body),
        "effort": get_effort(body) == "minimal",
        "luna's stop": body["model"] == CHEAP_MODEL and "stop" in body,
        "n: 1": body.get("n") == 1,
        "token limit": body.get("max_output_tokens", 16) < 16,
    }
    return next((name for name, is_violated in violations.items() if is_violated), None)


def classify_call(body):
    text = json.dumps(body)
    if "Compare answer_1 and answer_2" in text:
        return "judge"
    return "monitor" if "You check one answer" in text else "generation"


class _JudgeResponse(VendorResponse):
    """Bills few tokens, so that the learning budget does not delay a test's audits."""

    def build_body(self, api, request_body):
        body = super().build_body(api, request_body)
        prefixes = ("prompt", "completion") if api == "chat" else ("input", "output")
        return body | {"usage": {f"{prefix}_tokens": 1 for prefix in prefixes}}


class StrictOpenAI:
    """A step for `ScriptedUpstream`. The two models' texts differ, so audits call the judge."""

    def __init__(self, upstream):
        self.rejections = []
        upstream.reset()
        for model in (CHEAP_MODEL, STRONG_MODEL):
            upstream.set_script(model, self)

    def __call__(self, seen):
        body = seen.body
        if violation := find_violation(detect_api(seen), body):
            self.rejections.append((violation, body))
            return ScriptedFailure(400, f"Unsupported parameter: {violation}")
        match classify_call(body):
            case "judge":
                return _JudgeResponse('{"reason": "Both name the same city.", "verdict": "agree"}')
            case "monitor":
                return VendorResponse("Y")
        if body.get("tools"):
            thinking = "Look it up." if get_effort(body) != "none" else ""
            return VendorResponse(
                "", calls=(("get_weather", '{"city": "Paris"}'),), thinking=thinking
            )
        if seen.model == CHEAP_MODEL:
            return VendorResponse("The capital is Paris, which lies on the Seine in the north.")
        return VendorResponse("France is governed from Paris, its largest city by population.")
