"""A model's deployments: balancing, failover, affinity and hang detection, over real sockets."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web
from pydantic import ValidationError

from tests.dialects.wire import build_request
from tests.support.proxy import wait_until
from tests.support.scripted import ScriptedFailure, ScriptedResponse
from tierwise.config.models import Model
from tierwise.core.commands import Call, CallPurpose, Outcome
from tierwise.core.errors import InvalidResponseError, UsageError
from tierwise.dialects import registry
from tierwise.upstream.client import create_upstreams, validate_model
from tierwise.upstream.failover import hang_detector, retry
from tierwise.upstream.failover.balancer import STALL_CALL_COUNT
from tierwise.upstream.failover.breaker import FAILURE_THRESHOLD
from tierwise.upstream.http import open_session

HANG = ScriptedResponse(delay_s=3600)
LONG_TEXT = "word " * 1000


@pytest.fixture(autouse=True)
def reset_upstream(upstream, monkeypatch):
    upstream.reset()
    monkeypatch.setattr(retry, "INITIAL_DELAY_S", 0)


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(hang_detector, "SILENCE_S", 0.1)
    monkeypatch.setattr(hang_detector, "PROBE_TIMEOUT_S", 0.5)


def run_scenario(upstream, scenario, deployments=({"model": "a"}, {"model": "b"}), **settings):
    model = Model(**upstream.build_model("large", deployments=list(deployments), **settings))

    async def run():
        async with open_session() as session:
            return await scenario(create_upstreams({"large": model}, session)["large"])

    return asyncio.run(run())


async def send_call(client, live=False, purpose=CallPurpose.ANSWER, dialect="chat", **fields):
    call = Call("large", build_request(dialect, **fields), purpose)
    result = await (client.open_stream if live else client.execute_call)(call)
    if isinstance(result, Outcome):
        return result
    stream, _ = result
    while not stream.is_finished:
        await stream.read_chunk()
    stream.close()
    return Outcome(stream.relay.build_response(), stream.failure)


def send_calls(upstream, count, *deployments, live=False, **settings):
    async def scenario(client):
        return [await send_call(client, live) for _ in range(count)]

    return run_scenario(upstream, scenario, *deployments, **settings)


def count_requests(upstream):
    return Counter(received.model for received in upstream.received)


def build_messages(*texts, system="Be brief."):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


def test_calls_follow_weights(upstream):
    send_calls(upstream, 30, [{"model": "a", "weight": 2}, {"model": "b"}])
    assert count_requests(upstream) == {"a": 20, "b": 10}


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("failure", "expected_count"),
    [
        (ScriptedFailure(500), FAILURE_THRESHOLD),
        (ScriptedFailure(401), FAILURE_THRESHOLD),
        (ScriptedFailure(404), FAILURE_THRESHOLD),
        (ScriptedFailure(429, headers={"x-should-retry": "false"}), FAILURE_THRESHOLD),
        (ScriptedFailure(429, headers={"retry-after": "60"}), 1),
    ],
)
def test_failing_deployment_is_avoided(upstream, failure, expected_count, live):
    upstream.set_script("a", failure)
    assert not any(outcome.failure for outcome in send_calls(upstream, 20, live=live))
    assert count_requests(upstream) == {"a": expected_count, "b": 20}


def test_invalid_request_does_not_fail_over(upstream):
    upstream.set_script("a", ScriptedFailure(400))
    assert send_calls(upstream, 1)[0].failure.status == 400
    assert count_requests(upstream) == {"a": 1}


def test_answer_bypasses_open_breakers_and_draft_does_not(upstream):
    for name in "ab":
        upstream.set_script(name, *[ScriptedFailure(500)] * FAILURE_THRESHOLD, ScriptedResponse())

    async def scenario(client):
        for _ in range(FAILURE_THRESHOLD):
            await send_call(client)
        return await send_call(client, purpose=CallPurpose.DRAFT), await send_call(client)

    draft, answer = run_scenario(upstream, scenario, retries=0)
    assert draft.failure.kind == "circuit_open"
    assert answer.response


@pytest.mark.parametrize(("header", "expected_count"), [("false", 1), ("true", 3)])
def test_should_retry_header_is_obeyed(upstream, header, expected_count):
    upstream.set_script("large", ScriptedFailure(429, headers={"x-should-retry": header}))
    [outcome] = send_calls(upstream, 1, [])
    assert outcome.failure.should_retry is (header == "true")
    assert len(upstream.received) == expected_count


def test_hosted_tool_request_is_sent_once(upstream):
    upstream.set_script("a", ScriptedFailure(500))
    outcome = run_scenario(upstream, lambda client: send_call(client, web_search_options={}))
    assert outcome.failure.status == 500
    assert count_requests(upstream) == {"a": 1}


def test_call_is_priced_at_its_deployment(upstream):
    deployments = [{"model": "a"}, {"model": "b", "price": {"input": 3, "output": 12}}]
    first, second = send_calls(upstream, 2, deployments)
    assert second.cost_usd == pytest.approx(3 * first.cost_usd)


@pytest.mark.parametrize("live", [False, True])
def test_hung_deployment_fails_over_and_recovers(upstream, short_silence, live):
    upstream.set_script("a", HANG)

    async def scenario(client):
        async def send_sequence():
            return [await send_call(client, live) for _ in range(10)]

        results = await asyncio.gather(*(send_sequence() for _ in range(4)))
        hung = client.pool.primary
        assert hung.is_hung
        assert len(upstream.get_requests("a")) <= STALL_CALL_COUNT + 2  # one is the probe
        upstream.set_script("a", ScriptedResponse())
        hung.breaker.paused_until = 0
        await send_call(client)
        await asyncio.to_thread(wait_until, lambda: not hung.breaker.is_open)
        return [outcome for outcomes in results for outcome in outcomes]

    assert not any(outcome.failure for outcome in run_scenario(upstream, scenario))


@pytest.mark.parametrize("is_probe_slow", [False, True])
def test_slow_response_is_not_aborted_or_repeated(upstream, short_silence, is_probe_slow):
    def respond(received):
        return ScriptedResponse(delay_s=2 if is_probe_slow or received.question == "Think" else 0)

    for name in "ab":
        upstream.set_script(name, respond)
    outcome = run_scenario(upstream, lambda c: send_call(c, messages=build_messages("Think")))
    assert outcome.response
    assert [received.question for received in upstream.received].count("Think") == 1
    assert len(upstream.received) > 1  # it was probed


def test_only_deployment_is_aborted_for_a_fallback(upstream, short_silence, monkeypatch):
    monkeypatch.setattr(hang_detector, "PROBE_TIMEOUT_S", 0.02)
    upstream.set_script("large", HANG)
    [outcome] = send_calls(upstream, 1, [], fallbacks=["backup"])
    assert outcome.failure.kind == "timeout"


def test_permanent_error_in_successful_body_is_not_retried(upstream, monkeypatch):
    def raise_permanent_error(*_):
        raise InvalidResponseError("too long", code="context_length_exceeded", is_permanent=True)

    monkeypatch.setattr(registry, "parse_response", raise_permanent_error)
    [outcome] = send_calls(upstream, 1)
    assert (outcome.failure.code, len(upstream.received)) == ("context_length_exceeded", 1)


def test_first_byte_timeout_fails_over_and_bills_the_abandoned_prompt(upstream):
    upstream.set_script("a", HANG)
    deployments = [{"model": "a", "first_byte_timeout_s": 0.05}, {"model": "b"}]
    failed_over, direct = send_calls(upstream, 2, deployments)
    assert failed_over.response
    assert failed_over.cost_usd > direct.cost_usd


def test_long_prefix_stays_on_one_deployment_until_it_is_hot(upstream):
    async def scenario(client):
        for index in range(100):
            await send_call(client, messages=build_messages(f"Q{index}", system=LONG_TEXT))

    run_scenario(upstream, scenario)
    assert len({received.model for received in upstream.received[:20]}) == 1
    assert min(count_requests(upstream)[name] for name in "ab") > 20


def test_conversations_are_spread_and_each_keeps_its_deployment(upstream):
    async def scenario(client):
        for turns in ((), ("A", "Q"), ("A", "Q", "A", "Q")):
            for index in range(11):
                await send_call(client, messages=build_messages(f"{index} {LONG_TEXT}", *turns))

    run_scenario(upstream, scenario)
    models = [received.model for received in upstream.received]
    assert models == models[:11] * 3
    assert set(models) == {"a", "b"}


def respond_with_stored_state(received):
    previous_id = received.body.get("previous_response_id")
    if previous_id and not previous_id.startswith(f"resp_{received.model}"):
        return ScriptedFailure(404, "Previous response not found.")
    content = [{"type": "output_text", "text": "4"}]
    output = [{"type": "message", "role": "assistant", "content": content}]
    body = {"id": f"resp_{received.model}1", "object": "response", "status": "completed"}
    return web.json_response(body | {"output": output})


def test_stored_response_is_continued_by_its_deployment(upstream):
    for name in "ab":
        upstream.set_script(name, respond_with_stored_state)

    async def scenario(client):
        # The first id is unknown to this process, as if another replica had served it.
        return [
            await send_call(client, dialect="responses", previous_response_id="resp_b1")
            for _ in range(4)
        ]

    assert all(outcome.response for outcome in run_scenario(upstream, scenario, api="responses"))
    assert count_requests(upstream) == {"a": 1, "b": 4}


def test_outage_of_state_holder_is_not_reported_as_not_found(upstream):
    upstream.set_script("a", ScriptedFailure(503))
    upstream.set_script("b", respond_with_stored_state)

    def scenario(client):
        return send_call(client, dialect="responses", previous_response_id="resp_a1")

    assert run_scenario(upstream, scenario, api="responses").failure.status == 503


def test_headers_are_inherited_expanded_and_redacted(upstream, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", "secret-0123456789")
    upstream.set_script("a", ScriptedFailure(400, "bad secret-0123456789 for proj_1"))
    headers = {"OpenAI-Project": "proj_1", "X-Gateway": "Token ${GATEWAY_TOKEN}"}
    [outcome] = send_calls(upstream, 1, headers=headers)
    sent = upstream.received[0].request.headers
    assert (sent["openai-project"], sent["x-gateway"]) == ("proj_1", "Token secret-0123456789")
    assert outcome.failure.message.endswith("bad [redacted] for proj_1")


def test_missing_header_variable_names_its_deployment(upstream):
    model = Model(**upstream.build_model("m", deployments=[{}, {"headers": {"x": "${UNSET_X}"}}]))
    with pytest.raises(UsageError, match=r"models\.m\.deployments\.1\.headers: .* UNSET_X"):
        validate_model("m", model)


def test_deployments_inherit_settings_but_not_another_providers_key():
    settings = {"provider": "openai", "model": "m", "key_env": "KEY_A", "timeout_s": 9}
    azure_entry = {"provider": "azure", "url": "http://localhost/openai/v1"}
    model = Model(**settings, deployments=[{"weight": 2}, azure_entry])
    first, second = model.deployments
    assert (first.url, first.key_env) == ("https://api.openai.com/v1", "KEY_A")
    assert (second.key_env, second.timeout_s) == ("AZURE_OPENAI_API_KEY", 9)
    assert model.identity == Model(**settings).identity
    assert model.target.issuer == Model(**settings).target.issuer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deployments": [{"weight": 0}]}, "greater than 0"),
        ({"deployments": [{"deployments": [{}]}]}, "cannot be nested"),
        ({"deployments": [{"fallbacks": ["x"]}]}, "move `fallbacks`"),
        ({"deployments": [{"name": "x"}, {"name": "x"}]}, "same `name`"),
        ({"deployments": [{"provider": "azure"}]}, "url"),
        ({"headers": {"a b": "x"}}, "not a valid header name"),
        ({"headers": {"a": "x\r\nb: y"}}, "control characters"),
        ({"headers": {"Host": "x"}}, "remove `Host`"),
        ({"headers": {"a": "$TOKEN"}}, "environment variable as"),
        ({"auth": "aws"}, "accepts `key`"),
        ({"region": "us-east-1"}, "remove `region`"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        Model(provider="openai", model="m", **settings)
