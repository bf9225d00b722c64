"""The lifetime of streamed attempts, the order of call records, and the Python API's cache."""

import asyncio
import json
import time

import pytest

import tierwise
from tests.support.proxy import build_gated_route
from tests.support.scripted import (
    HIGH_LOGPROB,
    ScriptedResponse,
    ScriptedStream,
    ScriptedUpstream,
    build_chunk,
)
from tierwise.config.schema import CacheSettings, Config
from tierwise.core.commands import Call, Execute, ExecutionResult, Outcome, ParallelCalls
from tierwise.core.decision import Attempt, Decision
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.proxy.cache import CacheEntry, ResponseCache
from tierwise.runtime.executor import CommandExecutor, ResponseStream
from tierwise.upstream.client import create_upstreams
from tierwise.upstream.http import open_session

REQUEST = Request.from_messages([{"role": "user", "content": "Hi"}], stream=True)
DRAFT_CALL = Call("small", REQUEST, logprobs=True, first_tokens=1)
LOCAL_ATTEMPT = Attempt("decider", "accepted", Outcome(ModelResponse(text="yes")))
CANCELLED_DRAFT = ("small", "draft", "cancelled")


@pytest.fixture(scope="module")
def server():
    with ScriptedUpstream() as server:
        yield server


@pytest.fixture
def upstream(server):
    """`small` sends one token, and then stalls until its connection is closed."""
    server.reset()
    chunk = build_chunk({"role": "assistant", "content": "one"}, model="small")
    chunk["choices"][0]["logprobs"] = {"content": [{"token": "one", "logprob": HIGH_LOGPROB}]}
    server.set_script("small", ScriptedStream(chunk, 600))
    return server


def build_config(upstream):
    models = {
        "small": upstream.build_model("small", 0.1),
        "large": upstream.build_model("large", 2),
    }
    return {"models": models, "routes": {"auto": build_gated_route(audit={"rate": 1e-12})}}


def run_with_executor(upstream, scenario, execute=None):
    async def run_scenario():
        async with open_session() as session, asyncio.timeout(30):
            models = Config.model_validate(build_config(upstream)).models
            await scenario(CommandExecutor(create_upstreams(models, session), execute))

    asyncio.run(run_scenario())


async def wait_for_draft_disconnect(upstream):
    while not upstream.received[0].cancelled:  # noqa: ASYNC110 (set by another thread)
        await asyncio.sleep(0.01)


def summarize_calls(executor):
    return [(call.model, call.purpose, call.failure) for call in executor.call_records]


@pytest.mark.parametrize(
    ("commands", "expected_later_calls"),
    [
        ((), []),
        ((Execute("", ""),), []),
        ((Call("large", REQUEST, "check"),), [("large", "check", None)]),
        ((ParallelCalls((Call("large", REQUEST),) * 2),), [("large", "draft", None)] * 2),
    ],
    ids=["local_tier", "execute", "call", "parallel_calls"],
)
def test_rejected_stream_is_closed_and_billed_before_next_step(
    upstream, commands, expected_later_calls
):
    async def execute_code(command):
        await wait_for_draft_disconnect(upstream)  # times out if the stream is still open
        return ExecutionResult("passed")

    def generate_commands():
        draft = yield DRAFT_CALL
        assert draft.response.partial
        for command in commands:
            assert (yield command)
        return Decision((Attempt("small", "low_score", draft), LOCAL_ATTEMPT), cheap=True)

    async def check_executor(executor):
        decision = await executor.run_streaming_flow(generate_commands())
        assert decision.served is LOCAL_ATTEMPT
        assert summarize_calls(executor) == [CANCELLED_DRAFT, *expected_later_calls]
        assert executor.call_records[0].cost_usd > 0
        await wait_for_draft_disconnect(upstream)

    run_with_executor(upstream, check_executor, execute_code)


def test_calls_are_recorded_in_chronological_order(upstream):
    def generate_commands():
        draft = yield DRAFT_CALL
        yield Call("large", REQUEST, "check")
        outcome = yield Call("large", REQUEST, "answer")
        attempts = Attempt("small", "low_score", draft), Attempt("large", "low_score", outcome)
        return Decision(attempts, cheap=False)

    async def check_executor(executor):
        stream = await executor.run_streaming_flow(generate_commands())
        while not stream.is_finished:
            await stream.read_chunk()
        assert stream.close().served.response.text == "4"
        expected = [CANCELLED_DRAFT, ("large", "check", None), ("large", "answer", None)]
        assert summarize_calls(executor) == expected
        assert [request.model for request in upstream.received] == ["small", "large", "large"]

    run_with_executor(upstream, check_executor)


def test_gate_exception_closes_stream(upstream):
    def generate_commands():
        yield DRAFT_CALL
        raise ZeroDivisionError

    async def check_executor(executor):
        with pytest.raises(ZeroDivisionError):
            await executor.run_streaming_flow(generate_commands())
        assert summarize_calls(executor) == [CANCELLED_DRAFT]
        await wait_for_draft_disconnect(upstream)

    run_with_executor(upstream, check_executor)


def test_accepted_stream_stays_open_until_closed(upstream):
    def generate_commands():
        return Decision((Attempt("small", "accepted", (yield DRAFT_CALL)),), cheap=True)

    async def check_executor(executor):
        stream = await executor.run_streaming_flow(generate_commands())
        assert isinstance(stream, ResponseStream)
        assert b"one" in stream.first_bytes
        assert summarize_calls(executor) == []
        decision = stream.close()
        assert (decision.cheap, decision.served.outcome.failure.kind) == (True, "cancelled")
        assert summarize_calls(executor) == [CANCELLED_DRAFT]

    run_with_executor(upstream, check_executor)


def test_partial_draft_is_not_served_after_stream_closes(upstream):
    def generate_commands():
        draft = yield DRAFT_CALL
        yield Execute("", "")
        return Decision((Attempt("small", "accepted", draft),), cheap=True)

    async def check_executor(executor):
        with pytest.raises(RuntimeError, match="'small' was accepted after its stream closed"):
            await executor.run_streaming_flow(generate_commands())

    run_with_executor(upstream, check_executor)


def test_python_api_uses_response_cache(upstream, tmp_path):
    upstream.set_script("small", ScriptedResponse("four"))
    config_file = tmp_path / "tierwise.yaml"
    settings = {"database": f"sqlite:///{tmp_path}/tierwise.db", "cache": {"routes": ["auto"]}}
    config_file.write_text(json.dumps(build_config(upstream) | settings))

    async def complete_questions():
        async with tierwise.connect(config_file) as gateway:
            return [await gateway.complete(question) for question in ("2+2?", "2+2?", "1+3?")]

    miss, hit, other = asyncio.run(complete_questions())
    assert (miss.reason, hit.reason, other.reason) == ("accepted", "cached", "accepted")
    assert (hit.reply.text, hit.tier, hit.cost_usd) == ("four", "small", 0)
    assert miss.cost_usd > 0
    assert hit.id != miss.id
    assert len(upstream.received) == 2


def test_cache_applies_reloaded_memory_limit():
    cache, entry = ResponseCache(None), CacheEntry("", time.time(), "", 0, bytes(400_000))
    large, small, tiny = (CacheSettings(routes=["auto"], memory_mb=mb) for mb in (2, 1, 0.1))

    async def count_hits(settings):
        return sum([await cache.read_entry(key, settings) is not None for key in "abcd"])

    async def reload_limits():
        for key in "abcd":
            await cache.write_entry(key, entry, large)
        return [await count_hits(settings) for settings in (large, small, tiny)]

    assert asyncio.run(reload_limits()) == [4, 2, 0]
