"""The decider's classifier and the `classifier` signal, on simulated traffic."""

import json
import random
import subprocess
import sys
import zlib
from base64 import b64decode
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiers.classification_traffic import (
    CLASSES,
    FIELDS_BY_FORMAT,
    SYSTEM_PROMPT,
    build_request,
    build_response,
    generate_pairs,
    generate_tickets,
)
from tierwise.autopilot.learning.local_training import LocalFitJob
from tierwise.core.audit_records import AuditResult, AuditSelection, PlanVersion
from tierwise.core.commands import Failure, Outcome, run_flow
from tierwise.core.decision import Attempt, Decision
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage
from tierwise.routing.cascade import Gate, try_tier
from tierwise.routing.route import Route
from tierwise.tiers.base import read_gate_settings
from tierwise.tiers.decider import Decider
from tierwise.training import linear_model
from tierwise.training.classifier import fit_classifier
from tierwise.training.classifier_gate import StoredExample, fit_classifier_gate
from tierwise.training.local_signals import AuditedRequest, fit_local_signals

TICKETS = generate_tickets(300)
NEW_TICKETS = generate_tickets(50, seed=1)
ROUTE = Route(tiers=["decider", "large"])


def fit_decider(pairs):
    """Return a fitted decider after the JSON round trip of a plan."""
    classifier = fit_classifier(pairs)
    assert classifier
    return read_gate_settings(json.loads(Decider(classifier=classifier).model_dump_json()))


def count_matches(decider, pairs):
    predictions = [(decider.predict_response(request), expected) for request, expected in pairs]
    return sum(
        (result[0].text, result[0].tool_calls) == (expected.text, expected.tool_calls)
        for result, expected in predictions
        if not isinstance(result, str)
    )


@pytest.fixture(scope="module")
def decider():
    return fit_decider(generate_pairs(300))


@pytest.mark.parametrize("response_format", FIELDS_BY_FORMAT)
@pytest.mark.parametrize("script", ["latin", "cyrillic", "han", "thai"])
def test_classifier_reproduces_format_in_any_script(response_format, script):
    decider = fit_decider(generate_pairs(300, response_format, script=script))
    assert count_matches(decider, generate_pairs(50, response_format, script=script, seed=1)) >= 45


@pytest.mark.parametrize("role", ["system", "user"])
def test_classifier_finds_input_inside_long_instructions(role):
    rules = " ".join(f"Rule {'abcdefgh'[n % 8] * (n % 5 + 1)} applies." for n in range(100))

    def build_pair(text, name):
        content = f"{SYSTEM_PROMPT} {rules}\nTicket: {text}\n{rules}"
        follow_up = [{"role": "user", "content": "Go."}] if role == "system" else []
        request = Request.from_messages([{"role": role, "content": content}, *follow_up])
        return request, build_response(name)

    decider = fit_decider([build_pair(*ticket) for ticket in TICKETS])
    assert count_matches(decider, [build_pair(*ticket) for ticket in NEW_TICKETS]) >= 45


def test_classifier_uses_most_frequent_spelling():
    pairs = [
        (build_request(text), ModelResponse(name if index % 4 == 0 else f"{name.title()}."))
        for index, (text, name) in enumerate(TICKETS)
    ]
    assert {entry.text for entry in fit_classifier(pairs).classes} == {
        f"{name.title()}." for name in CLASSES
    }


@pytest.mark.parametrize(
    "build_text",
    [
        lambda text, name: f"This is about {text}",
        lambda text, name: json.dumps({"topic": name, "reason": text}),
        lambda text, name: name * 200,
        lambda text, name: "always the same",
    ],
)
def test_open_or_constant_responses_get_no_classifier(build_text):
    pairs = [(build_request(text), ModelResponse(build_text(text, name))) for text, name in TICKETS]
    assert fit_classifier(pairs) is None


def test_copies_of_few_inputs_get_no_classifier():
    assert fit_classifier(generate_pairs(60) * 10) is None


def test_classifier_stores_no_text_from_requests():
    private = [
        (build_request(f"{text} from ann@example.com"), ModelResponse("ann@example.com"))
        for text, _ in NEW_TICKETS
    ]
    decider = fit_decider(generate_pairs(300) + private)
    stored = decider.model_dump(mode="json")
    tables = zlib.decompress(b64decode(stored["classifier"]["model"].pop("tables")))
    for word in ("ann@", *(word for text, _ in TICKETS for word in text.split())):
        assert word not in json.dumps(stored) and word.encode() not in tables
    assert count_matches(decider, private) == 0


def test_classifier_is_pruned_to_size_limit(monkeypatch):
    size = len(fit_classifier(generate_pairs(300)).model.tables)
    monkeypatch.setattr(linear_model, "MAX_TABLE_BYTES", size * 0.9)
    decider = fit_decider(generate_pairs(300))
    assert len(decider.classifier.model.tables) <= size * 0.9
    assert count_matches(decider, generate_pairs(50, seed=1)) >= 45


@pytest.mark.parametrize(
    "texts",
    [
        [text for text, _ in generate_tickets(50, script="cyrillic")],
        ["Wo ist meine Bestellung, ich warte seit Tagen", "", " ", "?", "\U0001f600"],
    ],
)
def test_decider_abstains_on_unfamiliar_input(decider, texts):
    reasons = {decider.predict_response(build_request(text)) for text in texts}
    assert reasons == {"the input is unlike those that it has learned from"}


def test_decider_abstains_on_out_of_scope_request(decider):
    text = TICKETS[0][0]
    request = build_request(text)
    assert decider.predict_response(replace(request, max_tokens=3))[0].text == TICKETS[0][1]
    for other in (
        replace(request, choices=2),
        replace(request, requests_logprobs=True),
        replace(request, max_tokens=2),
        build_request(text, "json"),
        build_request(text, "tool"),
        build_request(text, stop="ing"),
        build_request([{"type": "text", "text": text}, {"type": "image_url", "image_url": "x"}]),
    ):
        assert isinstance(decider.predict_response(other), str)


def test_decider_reproduces_response_at_client_token_limit():
    def build_pair(text, name):
        response = ModelResponse(name, finish="length", usage=Usage(completion=1))
        return replace(build_request(text), max_tokens=1), response

    decider = fit_decider([build_pair(*ticket) for ticket in TICKETS])
    request, expected = build_pair(*TICKETS[0])
    attempt = run_flow(try_tier(Gate("decider", decider, 0.5), request), None)
    assert (attempt.reason, attempt.response.text) == ("accepted", expected.text)
    assert attempt.response.finish == "length"
    assert isinstance(decider.predict_response(build_request(TICKETS[0][0])), str)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(text=st.text(max_size=3000))
def test_decider_returns_class_or_reason_for_any_text(decider, text):
    result = decider.predict_response(build_request(text))
    assert isinstance(result, str) or (result[0].text in CLASSES and 0.5 <= result[1].value <= 1)


def test_serving_imports_no_scikit_learn(decider):
    script = (
        "import sys; from tierwise.tiers.decider import Decider, Request;"
        "decider = Decider.model_validate_json(sys.stdin.read());"
        "assert 'numpy' not in sys.modules;"
        "request = Request.from_messages([{'role': 'user', 'content': sys.argv[1]}]);"
        "print(decider.predict_response(request)[0].text, *{'sklearn', 'scipy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, TICKETS[0][0]]
    output = subprocess.check_output(command, input=decider.model_dump_json(), text=True)
    assert output.split() == [TICKETS[0][1]]


def test_decider_without_classifier_serializes_as_released():
    assert Decider().model_dump().keys() == {"type", "aliases", "any_system_prompt", "fit"}


def build_audited(pairs, tier="large"):
    result = AuditResult(PlanVersion(), AuditSelection(1.0))
    return [
        AuditedRequest(
            at,
            request,
            Decision((Attempt(tier, "accepted", Outcome(response)),), cheap=tier != "large"),
            result,
            {},
            {},
        )
        for at, (request, response) in enumerate(pairs)
    ]


def refit_decider(audited, current=None, changed_at=0):
    taught = {"decider": current.model_dump(mode="json")} if current else {}
    job = LocalFitJob(ROUTE.model_dump(mode="json"), taught, changed_at=changed_at)
    signal = fit_local_signals(job, audited).get("decider")
    return signal and read_gate_settings(signal)


def test_training_ignores_cheap_responses():
    pairs = generate_pairs(300)
    assert refit_decider(build_audited(pairs, "decider")) is None
    mislabeled = [(request, ModelResponse("spam")) for request, _ in generate_pairs(300, seed=2)]
    audited = build_audited(pairs) + build_audited(mislabeled, "decider")
    classes = refit_decider(audited).classifier.classes
    assert {entry.text for entry in classes} == set(CLASSES)


def test_classifier_is_replaced_only_if_refit_is_better(decider):
    pairs = generate_pairs(300)
    assert refit_decider(build_audited(pairs * 3), decider) is None
    assert refit_decider(build_audited(pairs + generate_pairs(300, seed=3)), decider) is None
    refitted = refit_decider(build_audited(pairs + generate_pairs(300, script="han")), decider)
    assert count_matches(refitted, generate_pairs(50, script="han", seed=1)) >= 45
    assert count_matches(refitted, generate_pairs(50, seed=1)) >= 45


def test_refit_discards_examples_from_before_reference_changed(decider):
    def rename_classes(pairs):
        return [(request, ModelResponse(f"new_{old.text}")) for request, old in pairs]

    audited = build_audited(generate_pairs(2000) + rename_classes(generate_pairs(250, seed=3)))
    refitted = refit_decider(audited, decider, changed_at=2000)
    assert count_matches(refitted, rename_classes(generate_pairs(50, seed=1))) >= 45


def fit_gate(peer_cost, is_predictable):
    """`small` is wrong on a fifth of the requests, and `medium` never."""
    generator, examples = random.Random(0), []
    for text, name in generate_tickets(400):
        name = name if is_predictable else generator.choice(CLASSES)
        draft = CLASSES[CLASSES.index(name) - 1] if generator.random() < 0.2 else name
        drafts = {"small": build_response(draft), "medium": build_response(name)}
        examples.append(StoredExample(build_request(text), build_response(name), drafts))
    classifier = fit_classifier([example[:2] for example in examples])
    gate = fit_classifier_gate(classifier, examples, "small", {"medium": peer_cost}, 0.05)
    return read_gate_settings(gate.model_dump(mode="json"))


def score_draft(gate, text, name, peer_outcome=None):
    outcomes = {"small": Outcome(build_response(name)), "medium": peer_outcome}
    flow = try_tier(Gate("small", gate, 0.5), build_request(text))
    return run_flow(flow, lambda call: outcomes[call.model]).score.value


def test_gate_scores_draft_by_classifier_agreement():
    gate = fit_gate(0.1, is_predictable=True)
    assert gate.get_model_names() == set()
    for text, name in NEW_TICKETS:
        wrong_name = CLASSES[CLASSES.index(name) - 1]
        assert score_draft(gate, text, name) > 0.8 > 0.2 > score_draft(gate, text, wrong_name)


def test_gate_asks_peer_only_where_it_saves_its_cost():
    expensive = fit_gate(0.9, is_predictable=False)
    assert expensive.get_model_names() == set()
    assert abs(expensive.fit.margin_weight) < 1  # margins on the training set would be informative
    gate, text = fit_gate(0.1, is_predictable=False), NEW_TICKETS[0][0]
    assert gate.get_model_names() == {"medium"}
    assert score_draft(gate, text, "login", Outcome(build_response("login"))) > 0.9
    assert score_draft(gate, text, "login", Outcome(build_response("billing"))) < 0.2
    assert score_draft(gate, text, "login", Outcome(failure=Failure("timeout", "slow"))) is None


def test_classifier_recognizes_copies_of_training_inputs(decider):
    is_copy = decider.classifier.is_training_input
    assert all(is_copy(build_request(text, system="Today is Monday.")) for text, _ in TICKETS)
    assert sum(is_copy(build_request(text)) for text, _ in NEW_TICKETS) <= 5
