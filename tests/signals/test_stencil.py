import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.signals import bfcl
from benchmarks.signals.stencil import evaluate_recorded_calls
from tierwise.core.commands import Call, Outcome, run_flow
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, ToolCall
from tierwise.features.memo import memoize_by_size
from tierwise.features.mentions import MentionIndex
from tierwise.routing.cascade import Gate, try_tier
from tierwise.signals.base import read_signal
from tierwise.signals.stencil import AMBIGUOUS_CALL_SCORE, Stencil


def build_tool(name, description="", required=(), **fields):
    parameters = {"type": "object", "properties": fields, "required": list(required)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


UNIT = {"enum": ["celsius", "fahrenheit", "kelvin"], "default": "celsius"}
DAYS = {"type": "integer", "maximum": 14, "description": "Defaults to 3. At most 14."}
WEATHER = build_tool(
    "weather", "The forecast", ["city"], city={"type": "string"}, unit=UNIT, days=DAYS
)
HOTELS = build_tool("hotels", "Find cheap hotel rooms", city={"type": "string"})


def build_request(question, *, before=(), **fields):
    messages = [*before, {"role": "user", "content": question}]
    return Request.from_messages(messages, **{"tools": [WEATHER, HOTELS], **fields})


def score_call(request, arguments, name="weather", **options):
    return Stencil(**options).score_response(request, bfcl.build_tool_response(name, arguments))


def score_structured_output(schema, value, question="", **options):
    expected = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    request = build_request(question, tools=[], response_format=expected)
    return Stencil(**options).score_response(request, ModelResponse(json.dumps(value)))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"unit": "kelvin"}, "`city` is missing"),
        ({"city": 5}, "`city` breaks the schema's `type`"),
        ({"city": "Oslo", "days": 15}, "`days` breaks the schema's `maximum`"),
        ({"city": "Oslo", "unit": "rankine"}, "`unit` breaks the schema's `enum`"),
        ({"city": "Oslo", "wind": True}, "the object has a field that the schema lacks"),
        ({"city": "Bergen"}, "the value of `city` is not in the conversation"),
        ({"city": "Oslo", "days": 14}, "the value of `days` is not in the conversation"),
        ({"city": "Oslo", "unit": "fahrenheit"}, "the value of `unit` is not in the conversation"),
        ({"city": "Oslo", "unit": "celsius"}, "the value of `unit` is not in the conversation"),
    ],
)
def test_invalid_call_is_vetoed_with_reason(arguments, reason):
    found = score_call(build_request("Oslo in kelvin, for five days"), arguments)
    assert (found.value, found.veto, found.reasons) == (0, True, (f"weather: {reason}",))


def test_grounded_values_and_defaults_pass():
    said = {"city": "Oslo", "unit": "kelvin", "days": 5}
    assert score_call(build_request("Oslo in kelvin, for five days"), said).meets_threshold(1)
    assert score_call(
        build_request("And oslo?"), {"city": "Oslo", "unit": "celsius", "days": 3}
    ).meets_threshold(1)


@pytest.mark.parametrize(
    ("text", "there", "not_there"),
    [
        ("a rate of 3%", [3, 0.03], [30, -3]),
        ("$1,200.50 or 2 million", [1200.5, 2_000_000, "1200.50", "USD"], [200, "EUR"]),
        ("flows=[200,300,400]", [200, 400], [200_300_400]),
        ("twenty-five, two hundred fifty", [25, 250], [20, 5, 200]),
        ("order ORD-1234.", ["ORD-1234", "ord-1234"], ["ORD-123", "RD-1234", "OR"]),
        ("id 9007199254740993", [9007199254740993], [9007199254740992]),
        ("mail jo.ann@a.example.org", ["jo.ann@a.example.org"], ["ann@a.example.org"]),
        ("March 3rd, 2024 at 5pm", ["2024-03-03", "17:00", "2024-03-03T17:00:00"], ["05:00"]),
        ("at 2024-03-03T09:30", ["2024-03-03", "09:30"], ["2024-03-04"]),
        ("John Smith and Jane Doe", ["jane doe"], ["John Doe", "Jan"]),
        ("São Paulo, Andrés", ["Sao Paulo"], ["Paul", "Andr", ""]),
        ("n: 12,000 or 7.5 or -4 or 3 500", [12000, 7.5, -4, 3500], [12, 7, 5, 4, 3, 500]),
        ("東京の天気は", ["東京"], ["京都"]),
        ("a C# developer", ["C#"], ["C++", "C"]),
    ],
)
def test_mention_index_matches_value_spellings(text, there, not_there):
    said = MentionIndex(text)
    assert [value for value in (*there, *not_there) if said.has_value(value)] == there


def test_aliases_and_free_fields_pass_grounding():
    request, call = (
        build_request("The Big Apple, in °F"),
        {"city": "New York", "unit": "fahrenheit"},
    )
    aliases = {"New York": ["big apple"], "fahrenheit": ["°F"]}
    assert len(score_call(request, call).reasons) == 2
    assert score_call(request, call, aliases=aliases).meets_threshold(1)
    assert score_call(request, call, free=["city", "weather.unit"]).meets_threshold(1)
    assert score_call(request, call, free=["city", "hotels.unit"]).veto
    assert score_call(request, {"city": 5}, free=["*"]).veto


@pytest.mark.parametrize("role", ["tool", "system", "assistant"])
def test_only_configured_roles_ground_values(role):
    request = build_request("What about there?", before=[{"role": role, "content": "Oslo"}])
    assert score_call(request, {"city": "Oslo"}).meets_threshold(1) == (role == "tool")
    assert score_call(request, {"city": "Oslo"}, roles=[role]).meets_threshold(1)


def test_client_tool_constraints_are_enforced():
    call, hotels = {"city": "Oslo"}, {"type": "function", "function": {"name": "hotels"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [hotels]}}
    for choice in ("none", hotels, allowed):
        request = build_request("Oslo", tool_choice=choice)
        assert score_call(request, call).veto
        assert score_call(request, call, "hotels").meets_threshold(1) == (choice != "none")
    assert score_call(build_request("Oslo"), call, "trains").veto
    assert (
        Stencil()
        .score_response(build_request("Oslo", tool_choice="required"), ModelResponse("Sunny"))
        .veto
    )
    twice = ModelResponse(tool_calls=bfcl.build_tool_response("weather", call).tool_calls * 2)
    assert Stencil().score_response(build_request("Oslo"), twice).meets_threshold(1)
    assert Stencil().score_response(build_request("Oslo", parallel_tool_calls=False), twice).veto
    assert (
        Stencil()
        .score_response(
            build_request("Oslo"), ModelResponse(tool_calls=(ToolCall("weather", "{"),))
        )
        .veto
    )


def test_worse_matching_function_scores_low():
    request = build_request("Cheap hotel rooms in Oslo")
    assert score_call(request, {"city": "Oslo"}).value == AMBIGUOUS_CALL_SCORE
    assert score_call(request, {"city": "Oslo"}, "hotels").value == 1


def test_prose_is_scored_by_prose_signal():
    def get_reason(signal):
        def call_model(call):
            return Outcome(ModelResponse("Hello", logprobs=(-0.01,) if call.logprobs else None))

        return run_flow(
            try_tier(Gate("small", read_signal(signal), 0.9), build_request("Hi")), call_model
        ).reason

    assert get_reason("stencil") == "no_score"
    assert get_reason({"type": "stencil", "prose": "logprob"}) == "accepted"


def test_structured_output_follows_references():
    item = {"properties": {"sku": {"type": "string"}}}
    schema = {"properties": {"items": {"items": {"$ref": "#/$defs/i"}}}, "$defs": {"i": item}}
    assert score_structured_output(schema, {"items": [{"sku": "A-1"}]}, "Send A-1").meets_threshold(
        1
    )
    (reason,) = score_structured_output(schema, {"items": [{"sku": "A-2"}]}, "Send A-1").reasons
    assert "`items[0].sku`" in reason
    fenced = ModelResponse("```json\n{}\n```")
    assert (
        Stencil()
        .score_response(build_request("", response_format={"type": "json_object"}), fenced)
        .veto
    )


def test_reasons_quote_no_user_or_model_text():
    for schema in ({"additionalProperties": {"type": "integer"}}, {}, {"properties": {}}):
        found = score_structured_output(schema, {"secret name": "secret value"})
        assert found.veto and "secret" not in str(found.reasons)


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"type": "secret"}, "#/type"),
        ({"properties": {"city": {"description": ["secret"]}}}, "#/properties/city/description"),
        ({"$schema": "secret"}, "#/"),
    ],
)
def test_invalid_schema_is_located_without_quoting(schema, place):
    [reason] = score_structured_output(schema, {}).reasons
    assert reason.endswith(f"`{place}`") and "secret" not in reason


def test_prose_signal_propagates_sandbox_requirement():
    assert Stencil(prose="execution").runs_code()
    assert not Stencil(prose="logprob").runs_code()


def test_narrowing_keeps_only_mentioned_values():
    def get_unit_schema(question, **options):
        call = Stencil(**options).prepare_call(Call("small", build_request(question)), 0.5)
        return call.request.decode_field("tools")[0]["function"]["parameters"]["properties"]["unit"]

    assert get_unit_schema("Oslo in kelvin", narrow=True) == {"enum": ["kelvin"]}
    assert get_unit_schema("Oslo", narrow=True) == UNIT
    assert get_unit_schema("Oslo in kelvin", narrow=True, free=["unit"]) == UNIT
    assert get_unit_schema("Oslo in kelvin") == UNIT


@pytest.mark.parametrize("keyword", ["$ref", "$schema", "$dynamicRef"])
def test_schema_references_are_not_fetched(keyword):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        assert score_structured_output({keyword: url}, {}).value is None
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_expensive_schemas_terminate():
    def score_value(schema, value):
        return score_structured_output(schema, value, free=["*"])

    assert score_value({"pattern": "^(a+)+$"}, "a" * 500 + "!").veto
    assert "lookaround" in score_value({"pattern": r"^(?=(a+)+\1$)"}, "a" * 500 + "!").reasons[0]
    assert score_value({"$ref": "#"}, {}).value is None
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    assert score_value({"$ref": "#/$defs/0", "$defs": doubling | {"40": {}}}, {}).value is None
    assert score_value({"pattern": "(?i)" + r"[\s\S]" * 30_000}, "a").value is None
    long_option = {"items": {"enum": ["a", "ab " * 60_000], "default": "a"}}
    assert score_structured_output(long_option, ["a"] * 300).value is None
    nested = {"anyOf": [{"items": {"$ref": "#"}, "minItems": 2}] * 2}
    assert score_value(nested, json.loads("[" * 50 + "]" * 50)).value is None


KEYWORDS = st.sampled_from(
    [
        *("type", "enum", "const", "properties", "items", "anyOf", "$ref", "$defs", "default"),
        *("pattern", "required", "additionalProperties", "patternProperties", "description", "a"),
    ]
)
JSON = st.recursive(
    st.sampled_from([None, True, 1, 1.5, 10**30, "", "a", "#", "#/a", "#/$defs/a", "object"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(JSON, JSON)
def test_any_schema_and_response_get_score(schema, value):
    for tools in ([{"function": {"name": "f", "parameters": schema}}], schema):
        request = build_request("a 1", tools=tools)
        Stencil(narrow=True).prepare_call(Call("small", request), None)
        assert score_call(request, value, "f").reasons


def test_cache_evicts_least_recently_used():
    computed_keys = []
    memoized = memoize_by_size(computed_keys.append, lambda key, _: len(key), max_bytes=4)
    for key in (b"aa", b"bb", b"aa", b"cc", b"aa", b"bb"):
        memoized(key)
    assert computed_keys == [b"aa", b"bb", b"cc", b"bb"]


def test_bfcl_calls_pass_and_mutations_fail():
    outcomes = evaluate_recorded_calls(bfcl.load_questions())
    for name in ("an accepted call passes", "a wrong function fails", "an ungrounded value fails"):
        assert sum(outcomes[name]) >= 0.9 * len(outcomes[name]) > 200, name
