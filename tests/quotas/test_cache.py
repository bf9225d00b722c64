import asyncio
import time

import pytest

from tests.quotas.conftest import build_config
from tests.support.proxy import Proxy, wait_until
from tests.support.scripted import (
    LOW_LOGPROB,
    ScriptedFailure,
    ScriptedResponse,
    ScriptedStream,
    ScriptedUpstream,
    build_chunk,
)
from tierwise.config.schema import CacheSettings as Settings
from tierwise.proxy.cache import MAX_BODY_BYTES, CacheEntry, ResponseCache


def get_cache_status(response):
    return response.headers.get("x-tierwise-cache")


def wait_for_cache_write(redis, send_request):
    """Return the response of `send_request`, once it is cached in Redis."""
    before = len(redis.client.keys("tierwise:cache:*"))
    response = send_request()
    wait_until(lambda: len(redis.client.keys("tierwise:cache:*")) > before)
    return response


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_other_replica_serves_cache_hit_with_headers(
    create_key_client, upstream, replicas, redis, stream
):
    upstream.set_script("small", ScriptedResponse("five", LOW_LOGPROB))
    key, before = create_key_client(), replicas[0].get_status("cached")
    first = wait_for_cache_write(redis, lambda: key.post(model="cached", stream=stream))
    second = key.post(model="cached", stream=stream)
    assert (get_cache_status(first), get_cache_status(second), len(upstream.received)) == (
        "miss",
        "hit",
        2,
    )
    assert second.content == first.content
    assert second.headers["content-type"] == first.headers["content-type"]
    assert second.headers["x-tierwise-tier"] == "large"
    assert second.headers["x-tierwise-reason"] == "cached"

    original, repeated = (
        replicas[0].wait_for_details(response).request for response in (first, second)
    )
    assert (repeated.cost_usd, repeated.top_tier_usd, repeated.cheap) == (0, 0, False)
    assert repeated.story.repeats.request_id == original.id != repeated.id
    after = replicas[0].get_status("cached")
    assert after["cache"]["hits"] == before["cache"]["hits"] + 1
    saved = after["cache"]["saved_usd"] - before["cache"]["saved_usd"]
    assert saved == pytest.approx(original.cost_usd)
    net = after["net_saving"]["usd"] - before["net_saving"]["usd"]
    assert net == pytest.approx(original.top_tier_usd - original.cost_usd)
    assert key.wait_for_ledger(2).spent_usd == pytest.approx(original.cost_usd)


def test_hit_requires_same_request_and_key(create_key_client, replicas, redis):
    key = create_key_client()
    wait_for_cache_write(redis, lambda: key.post(model="cached"))
    assert get_cache_status(key.post(model="cached")) == "hit"
    different = [
        create_key_client().post(model="cached"),
        replicas[0].post(model="cached"),
        key.post("What is 2 + 3?", "cached"),
        key.post(model="cached", temperature=0),
        key.post(model="cached", tierwise={"tests": "assert True"}),
        key.post(model="switched"),
        key.post(model="cached", headers={"cache-control": "no-cache"}),
    ]
    assert [get_cache_status(response) for response in different] == ["miss"] * 7
    assert get_cache_status(key.post(model="cached", headers={"cache-control": "no-store"})) is None
    assert get_cache_status(key.post(model="auto")) is None


@pytest.mark.parametrize(
    "invalid_response",
    [
        ScriptedFailure(400),
        ScriptedResponse(finish="length"),
        ScriptedStream(build_chunk({"content": "4"})),
        ScriptedResponse("4" * MAX_BODY_BYTES),
    ],
    ids=["error", "cut short", "broken stream", "too large"],
)
def test_invalid_response_is_not_cached(replicas, upstream, request, invalid_response):
    upstream.set_script("small", ScriptedResponse("five", LOW_LOGPROB))
    upstream.set_script("large", invalid_response)
    for _ in range(2):
        assert (
            get_cache_status(replicas[0].post(request.node.name, "cached", stream=True)) == "miss"
        )


def test_dialects_are_cached_separately(replicas, upstream):
    messages = [{"role": "user", "content": "Which API?"}]
    bodies = {
        "/v1/chat/completions": {"messages": messages, "max_tokens": 9},
        "/v1/messages": {"messages": messages, "max_tokens": 9},
        "/v1/responses": {"input": messages, "stream": True},
    }
    for path, body in bodies.items():
        first, second = (
            replicas[0].http.post(path, json={"model": "cached", **body}) for _ in "12"
        )
        assert (get_cache_status(first), get_cache_status(second), second.content) == (
            "miss",
            "hit",
            first.content,
        )


def test_bypass_invalidates_cached_cheap_responses(replicas, config):
    proxy = replicas[0]
    assert [get_cache_status(proxy.post("Bypassed?", "switched")) for _ in range(2)] == [
        "miss",
        "hit",
    ]
    switched = config["routes"]["switched"] | {"mode": "bypass"}
    proxy.configure(config | {"routes": config["routes"] | {"switched": switched}})
    wait_until(lambda: "configuration_reloaded" in proxy.log)
    response = proxy.post("Bypassed?", "switched")
    assert (get_cache_status(response), response.headers["x-tierwise-tier"]) == ("miss", "large")


def test_workload_bypass_invalidates_cached_cheap_responses(tmp_path):
    with ScriptedUpstream() as upstream:
        config = build_config(upstream)
        with Proxy(tmp_path, config) as proxy:
            hit = wait_until(
                lambda: (
                    get_cache_status(response := proxy.post(model="cached")) == "hit" and response
                )
            )
            assert hit.headers["x-tierwise-tier"] == "small"
            result = proxy.run("workloads", "bypass", "no-template", "--route", "cached")
            assert result.returncode == 0, result.stderr
            wait_until(
                lambda: proxy.post(model="cached", seed=time.time_ns()).json()["model"] == "large"
            )
            assert proxy.post(model="cached").headers["x-tierwise-tier"] == "large"


def test_audits_skip_cache_and_breach_disables_cheap_hits(replicas, upstream):
    proxy = replicas[0]
    upstream.set_script("small", ScriptedResponse("5"))
    first, second = (proxy.post("Breached?", "watched") for _ in range(2))
    assert proxy.wait_for_details(first).audit.result == "disagree"
    assert (get_cache_status(second), proxy.wait_for_details(second).audit) == ("hit", None)
    for number in range(60):
        proxy.post(f"What is {number} + 2?", "watched")
    proxy.wait_for_status(lambda status: status["state"] == "breach", "watched")
    wait_until(lambda: get_cache_status(proxy.post("Breached?", "watched")) == "miss")
    last = proxy.post("Breached?", "watched")
    assert (get_cache_status(last), last.headers["x-tierwise-tier"]) == ("miss", "small")
    proxy.wait_for_details(last)
    proxy.wait_for_audits(0, "watched")


def test_memory_cache_evicts_by_lru_and_ttl():
    cache, settings = ResponseCache(None), Settings(routes=["auto"], memory_mb=1, ttl_s=60)

    async def get_retained_keys():
        for number in range(100):
            await cache.write_entry(
                str(number), CacheEntry("", time.time(), "", 0, bytes(100_000)), settings
            )
            await cache.read_entry("0", settings)
        await cache.write_entry("99", CacheEntry("", time.time() - 61, "", 0, b""), settings)
        return [number for number in range(100) if await cache.read_entry(str(number), settings)]

    assert asyncio.run(get_retained_keys()) == [0, *range(91, 99)]
