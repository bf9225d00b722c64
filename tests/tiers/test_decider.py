import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from benchmarks.signals.bfcl import build_tool_response
from benchmarks.signals.decider import measure_decider
from benchmarks.signals.tool_traffic import ToolTraffic, load_domains
from tierwise.autopilot.learning.campaign_state import Campaign
from tierwise.autopilot.pacing import build_plan
from tierwise.autopilot.state import CostMeter, MovingAverage, RouteState
from tierwise.config.schema import Config
from tierwise.core.commands import run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.dialects import registry
from tierwise.routing.cascade import Gate, try_tier
from tierwise.routing.route import Route
from tierwise.tiers.base import read_gate_settings
from tierwise.tiers.decider import Decider
from tierwise.training.decider import fit_decider, fit_improved_decider

SHOP = ToolTraffic(load_domains()["shop"])
EXAMPLES = [SHOP.generate_example() for _ in range(600)]


def build_request(question, before=(), **fields):
    messages = [*before, {"role": "user", "content": question}]
    return Request.from_messages(messages, **{"tools": SHOP.tools, **fields})


@pytest.fixture(scope="module")
def decider():
    """A fitted decider after the JSON round trip of a plan."""
    return read_gate_settings(json.loads(fit_decider(Decider(), EXAMPLES).model_dump_json()))


@pytest.mark.parametrize(
    ("question", "function", "arguments"),
    [
        ("cancel ORD-7 please", "cancel_order", {"order": "ORD-7"}),
        ("Refund $1,200.50 for ORD-7", "refund", {"order": "ORD-7", "amount": 1200.5}),
        (
            "Move ORD-7 to 3 March 2027",
            "reschedule_delivery",
            {"order": "ORD-7", "day": "2027-03-03"},
        ),
        ("Find a store in Las Vegas", "find_store", {"city": "Las Vegas"}),
        (
            "Find “don't stop”, sorted by Price",
            "search_products",
            {"query": "don't stop", "sort": "price"},
        ),
        (
            "Move $5 to ACC-1 from ACC-2",
            "move_credit",
            {"amount": 5, "source": "ACC-2", "target": "ACC-1"},
        ),
        (
            "Move $5 from ACC-1 to ACC-2",
            "move_credit",
            {"amount": 5, "source": "ACC-1", "target": "ACC-2"},
        ),
    ],
)
def test_decider_copies_new_values_into_slots(decider, question, function, arguments):
    assert decider.decide_call(build_request(question))[:2] == (function, arguments)


@pytest.mark.parametrize(
    "question",
    [
        "Please never cancel my order ORD-7",
        "Cancel order ORD-7 unless it shipped",
        "Cancel order ORD-7 and ORD-8",
        "Cancel order SUB-7",
        "Cancel my order",
        "Refund €20 for ORD-7",
        "Refund < $20 for ORD-7",
        "Refund $20 each for ORD-7",
        "Move ORD-7 to 03/04/2027",
        "Find a store in Rio de Janeiro",
        "Find a store in Palma nova",
        "Transfer $5 ACC-1 ACC-2",
        "Storniere bitte sofort ORD-7",
        "",
    ],
)
def test_decider_abstains_on_ambiguous_question(decider, question):
    assert isinstance(decider.decide_call(build_request(question)), str)


def test_decider_abstains_on_sole_feasible_function(decider):
    """Only `find_store` can use a name, which would make it certain among feasible functions."""
    for question in ("Track Oslo", "Cancel my order in Oslo", "Refund Oslo"):
        assert isinstance(decider.decide_call(build_request(question)), str)


def test_decider_abstains_on_out_of_scope_request(decider):
    question = "Please cancel ORD-7."
    image_parts = [
        {"type": "text", "text": question},
        {"type": "image_url", "image_url": {"url": ""}},
    ]
    for request in (
        build_request(question, tool_choice="none"),
        build_request(question, tool_choice={"type": "function", "function": {"name": "refund"}}),
        build_request(question, response_format={"type": "json_object"}),
        build_request(question, tools=SHOP.tools[1:]),
        build_request(question, [{"role": "system", "content": "Ask before you cancel."}]),
        build_request(question, [{"role": "user", "content": "Only pretend."}]),
        build_request(question + " " * 300),
        build_request(image_parts),
    ):
        assert isinstance(decider.decide_call(request), str)
    assert (
        decider.decide_call(build_request(question, tools=SHOP.tools[::-1])).function
        == "cancel_order"
    )


def test_decider_abstains_on_stored_conversation():
    def parse_body(**fields):
        tools = [{"type": "function", **tool["function"]} for tool in SHOP.tools]
        body = {"model": "auto", "input": "Cancel ORD-7", "tools": tools, **fields}
        return Decider().parse_request(
            registry.get_dialect("responses").parse_request(json.dumps(body).encode(), {})
        )

    assert parse_body().catalog.functions.keys() == load_domains()["shop"]["functions"].keys()
    assert isinstance(parse_body(previous_response_id="resp_1"), str)
    assert isinstance(parse_body(conversation="conv_1"), str)


def test_decider_distinguishes_system_prompts_unless_configured():
    def build_prompted_request(prompt, question="Please cancel ORD-7."):
        return build_request(question, [{"role": "system", "content": prompt}])

    examples = [
        (build_prompted_request("Day 12", request.question), response)
        for request, response in EXAMPLES[:200]
    ]
    strict, loose = (fit_decider(Decider(any_system_prompt=on), examples) for on in (False, True))
    assert strict.decide_call(build_prompted_request("Day 13")).function == "cancel_order"
    assert isinstance(strict.decide_call(build_prompted_request("Be brief")), str)
    assert loose.decide_call(build_prompted_request("Be brief")).function == "cancel_order"


def test_aliases_map_to_enum_values():
    cheapest = [
        (
            build_request(f'Find "item {n}", cheapest first'),
            build_tool_response("search_products", arguments),
        )
        for n in range(5)
        if (arguments := {"query": f"item {n}", "sort": "price"})
    ]
    aliases = {"price": ["cheapest"], "rating": ["best rated"]}
    fitted = fit_decider(Decider(aliases=aliases), EXAMPLES[:200] + cheapest)
    assert (
        fitted.decide_call(build_request('Find "a hat", best rated first')).arguments["sort"]
        == "rating"
    )


def test_decider_stores_no_text_or_ungrounded_values():
    private_example = (
        build_request("Cancel my confidential order"),
        build_tool_response("cancel_order", {"order": "SECRET-1"}),
    )
    fitted = fit_decider(Decider(), EXAMPLES[:150] + [private_example] * 20)
    assert isinstance(fitted.decide_call(private_example[0]), str)
    stored = fitted.model_dump_json()
    assert not any(text in stored for text in ("SECRET", "confidential", "ORD-", "Oslo", "kettle"))


def test_decider_is_replaced_only_on_significant_gain(decider):
    assert fit_improved_decider(Decider(), EXAMPLES[:200]).fit
    assert fit_improved_decider(Decider(), EXAMPLES[:60]) is None
    assert (
        fit_improved_decider(
            Decider(), [(request, ModelResponse("Sure.")) for request, _ in EXAMPLES]
        )
        is None
    )
    assert fit_improved_decider(decider, EXAMPLES[:300]) is None
    redeployed = [
        (r.replace_fields(tools=[*SHOP.tools, {"type": "x"}]), response)
        for r, response in EXAMPLES[:200]
    ]
    assert fit_improved_decider(decider, redeployed).fit.keys() != decider.fit.keys()


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["cancel", "ORD-7", "$5", "Oslo", '"', "'", "1e99"])
        | st.text("aZ9.,-$%@#’\n<東İ²", max_size=4)
    )
)
def test_decider_returns_call_or_reason_for_any_question(decider, words):
    prediction = decider.decide_call(build_request(" ".join(words)))
    assert isinstance(prediction, str) or 0.55 <= prediction.probability <= 1


def test_decider_generalizes_to_held_out_simulated_phrasings():
    held_out = measure_decider(load_domains()["office"])[0][True]
    assert held_out["answered"] >= 0.7 * held_out["supported"]
    assert held_out["exact"] >= 0.98 * held_out["calls"]


@pytest.mark.parametrize(
    ("tiers", "models", "message"),
    [
        (["decider"], ["large"], "cannot be last"),
        ([{"model": "decider", "threshold": 0.9}, "large"], ["large"], "once certified"),
        ([{"model": "decider", "signal": "logprob"}, "large"], ["large"], "tier of its own"),
        ([{"model": "small", "signal": "decider"}, "large"], ["small", "large"], "tier of its own"),
        (["large"], ["decider", "large"], "built-in tier"),
    ],
)
def test_invalid_decider_settings_report_cause(tiers, models, message):
    models = {name: {"provider": "openai", "model": name} for name in models}
    with pytest.raises(ValidationError, match=message):
        Config.model_validate({"models": models, "routes": {"auto": {"tiers": tiers}}})


def test_decider_route_keeps_minimum_example_rate():
    def get_label_rate(tiers, stage, sample_count):
        meter = CostMeter(label_usd=MovingAverage(0.0, sample_count))
        state = RouteState("binding", 0, campaign=Campaign(stage=stage), meter=meter)
        return build_plan(Route(tiers=tiers), state).label_rate

    assert get_label_rate(["decider", "large"], "learning", 100) == 1
    assert get_label_rate(["decider", "large"], "learning", 5000) == 0.05
    assert get_label_rate(["decider", "large"], "done", 5000) == 0.05
    assert get_label_rate(["small", "large"], "done", 5000) == 0


def test_local_tier_reports_confidence_and_abstention_directly(decider):
    def run_tier(question):
        return run_flow(try_tier(Gate("decider", decider, 0.5), build_request(question)), None)

    accepted, abstained = run_tier("cancel ORD-7 please"), run_tier("Cancel my order")
    expected = decider.decide_call(build_request("cancel ORD-7 please")).probability
    assert (accepted.reason, accepted.response.logprobs) == ("accepted", None)
    assert accepted.score.value == pytest.approx(expected)
    assert (abstained.reason, abstained.response.refusal) == ("abstained", None)
    assert abstained.score.reasons == (decider.decide_call(build_request("Cancel my order")),)


def test_route_lists_model_tiers_without_decider():
    route = Route(tiers=["decider", "small", "large"])
    assert [tier.model for tier in route.model_tiers] == ["small", "large"]
    assert route.remove_local_tiers() == Route(tiers=["small", "large"])
