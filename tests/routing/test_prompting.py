from dataclasses import replace

import pytest
from pydantic import ValidationError

from tierwise.auditing.audit import AuditSample, run_audit
from tierwise.core.audit_records import AuditSelection, PlanVersion
from tierwise.core.commands import Failure, Outcome, run_flow
from tierwise.core.request import ProviderConstraints, Request
from tierwise.core.response import ModelResponse, ToolCall
from tierwise.routing.cascade import run_cascade
from tierwise.routing.plan import Plan, build_policy
from tierwise.routing.route import Route

SMALL = {"model": "small", "signal": "logprob", "threshold": 0.9}
CONTEXTUAL = {"model": "large", "contextual": True}
TEMPLATE = {"system": "Be brief.", "user": "Q: {question} {as json}"}
QUESTION = [{"role": "user", "content": "How many {things}?"}]
LOW_SCORE_RESPONSE, HIGH_SCORE_RESPONSE = (
    ModelResponse("41", logprobs=(-2.0,)),
    ModelResponse("41", logprobs=(0.0,)),
)


class ScriptedModels:
    """Returns each model's scripted response, and records the calls."""

    def __init__(self, **responses):
        self.responses, self.calls = {"large": ModelResponse("42")} | responses, []

    def __call__(self, call):
        self.calls.append(call)
        response = self.responses[call.model]
        return response if isinstance(response, Outcome) else Outcome(response)

    def get_sent_messages(self, model, purpose=None):
        calls = [c for c in self.calls if c.model == model and purpose in (None, c.purpose)]
        return [call.request.decode_field("messages") for call in calls]


def serve_request(route, models, request=None):
    request = request or Request.from_messages(QUESTION)
    return run_flow(run_cascade(build_policy(route, Plan("")), request), models)


def collect_example(route, models):
    plan = Plan("", PlanVersion(learning=True))
    selection = AuditSelection(1.0, label=True)
    sample = AuditSample(
        Request.from_messages(QUESTION), serve_request(route, models), selection, plan.stamp
    )
    return run_flow(run_audit(route, plan, sample, 1.0), models).result


def test_next_tier_receives_no_draft_by_default():
    models = ScriptedModels(small=LOW_SCORE_RESPONSE)
    serve_request(Route(tiers=[SMALL, "large"]), models)
    assert models.get_sent_messages("large") == [QUESTION]


def test_contextual_tier_receives_draft_and_reasons():
    models = ScriptedModels(small=LOW_SCORE_RESPONSE)
    decision = serve_request(Route(tiers=[SMALL, CONTEXTUAL]), models)
    [[question, draft, feedback]] = models.get_sent_messages("large")
    assert (question, draft) == (QUESTION[0], {"role": "assistant", "content": "41"})
    assert "confidence in it was low" in feedback["content"]
    assert decision.served.added_tokens > 40


def test_middle_tier_supports_contextual_option():
    models = ScriptedModels(small=LOW_SCORE_RESPONSE, middle=LOW_SCORE_RESPONSE)
    serve_request(Route(tiers=[SMALL, SMALL | CONTEXTUAL | {"model": "middle"}, "large"]), models)
    assert [len(models.get_sent_messages(model)[0]) for model in ("small", "middle", "large")] == [
        1,
        3,
        1,
    ]


@pytest.mark.parametrize(
    "draft",
    [
        ModelResponse("4", finish="length"),
        ModelResponse(""),
        ModelResponse("41"),
        Outcome(failure=Failure("timeout", "")),
    ],
)
def test_draft_without_failed_check_is_omitted(draft):
    models = ScriptedModels(small=draft)
    serve_request(Route(tiers=[SMALL, CONTEXTUAL]), models)
    assert models.get_sent_messages("large") == [QUESTION]


def test_rejected_tool_call_is_rendered_as_text():
    models = ScriptedModels(small=ModelResponse(tool_calls=(ToolCall("count", '{"of'),)))
    serve_request(Route(tiers=[SMALL, CONTEXTUAL]), models)
    assert models.get_sent_messages("large")[0][1] == {
        "role": "assistant",
        "content": '[call count({"of)]',
    }


def test_prefill_remains_last_message():
    models, messages = (
        ScriptedModels(small=LOW_SCORE_RESPONSE),
        [*QUESTION, {"role": "assistant", "content": "N="}],
    )
    serve_request(Route(tiers=[SMALL, CONTEXTUAL]), models, Request.from_messages(messages))
    assert models.get_sent_messages("large") == [messages]


def test_unrewritable_request_is_sent_unchanged():
    models = ScriptedModels(small=LOW_SCORE_RESPONSE)
    request = replace(
        Request.from_messages(QUESTION), constraints=ProviderConstraints(features=("citations",))
    )
    serve_request(Route(tiers=[SMALL, CONTEXTUAL | {"template": TEMPLATE}]), models, request)
    assert models.calls[-1].request is request


def test_template_applies_only_to_its_tier():
    models = ScriptedModels(small=LOW_SCORE_RESPONSE)
    serve_request(Route(tiers=[SMALL | {"template": TEMPLATE}, "large"]), models)
    contents = [message["content"] for message in models.get_sent_messages("small")[0]]
    assert contents == ["Be brief.", "Q: How many {things}? {as json}"]
    assert models.get_sent_messages("large") == [QUESTION]


def test_template_preserves_system_prompt_and_images():
    models, image = (
        ScriptedModels(small=HIGH_SCORE_RESPONSE),
        {"type": "image_url", "image_url": {"url": "data:,"}},
    )
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": [image]}]
    route = Route(tiers=[SMALL | {"template": TEMPLATE}, "large"])
    serve_request(route, models, Request.from_messages(messages))
    [[system, user]] = models.get_sent_messages("small")
    assert system["content"] == "Be kind.\n\nBe brief."
    assert [part.get("text", part) for part in user["content"]] == ["Q: ", image, " {as json}"]


@pytest.mark.parametrize("last", [CONTEXTUAL, {"model": "large", "template": TEMPLATE}])
def test_templated_response_is_not_reused_as_reference(last):
    models = ScriptedModels(small=LOW_SCORE_RESPONSE)
    audit_result = collect_example(Route(tiers=[SMALL, last]), models)
    assert models.get_sent_messages("large", "reference") == [QUESTION]
    assert audit_result.label.drafts[0].verdict == "disagree"


def test_training_examples_use_serving_template():
    models = ScriptedModels(small=HIGH_SCORE_RESPONSE)
    collect_example(Route(tiers=[{"model": "small", "template": TEMPLATE}, "large"]), models)
    assert [messages[0]["content"] for messages in models.get_sent_messages("small")] == [
        "Be brief."
    ]
    assert models.get_sent_messages("large") == [QUESTION]


def test_binding_includes_template_and_contextual():
    tier_lists = ([SMALL, "large"], [SMALL, CONTEXTUAL], [SMALL | {"template": TEMPLATE}, "large"])
    assert (
        len({Route(tiers=t).compute_binding({"small": "s", "large": "l"}) for t in tier_lists}) == 3
    )


@pytest.mark.parametrize(
    ("tiers", "advice"),
    [
        ([SMALL | {"contextual": True}, "large"], "has no draft to see"),
        (["small", CONTEXTUAL, "huge"], "keep `contextual` for the last tier"),
        ([SMALL | {"template": {"user": "Think."}}, "large"], "must hold {question} once"),
    ],
)
def test_invalid_setting_is_rejected(tiers, advice):
    with pytest.raises(ValidationError, match=advice):
        Route(tiers=tiers)
