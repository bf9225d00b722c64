import time
from collections import Counter

import openai
import pytest

from tests.quotas.conftest import KeyClient, build_config
from tests.support.proxy import Proxy, wait_until
from tests.support.scripted import (
    LOW_LOGPROB,
    ScriptedFailure,
    ScriptedResponse,
    ScriptedStream,
    build_chunk,
)
from tierwise.store import keys
from tierwise.store.engine.migrate import open_database

PROMPT_USD = 20 * 250 / 1e6


def build_longest_response(received, **fields):
    """Return a response that uses the whole token limit."""
    usage = {"prompt_tokens": 20, "completion_tokens": received.body.get("max_tokens", 100_000)}
    return ScriptedResponse(usage=usage, **{"delay_s": 0.1} | fields)


def count_statuses(responses):
    return Counter(response.status_code for response in responses)


def wait_for_rate_window():
    wait_until(lambda: time.time() % 60 < 50)


def test_budget_for_one_request_admits_one_of_twenty(create_key_client, upstream):
    upstream.set_script("large", build_longest_response)
    key = create_key_client(budget_usd=1.5)
    responses = key.post_concurrently(20, max_tokens=1000)
    assert count_statuses(responses) == {200: 1, 429: 19}
    assert len(upstream.received) == 1
    status = key.wait_for_ledger(1)
    assert status.spent_usd == status.budget.spent_usd == pytest.approx(1 + PROMPT_USD)


def test_sqlite_budget_is_shared_by_workers_and_survives_restart(tmp_path, upstream):
    upstream.set_script("large", build_longest_response)
    proxy = Proxy(tmp_path, build_config(upstream), "--workers", 2)
    open_database(f"sqlite:///{tmp_path}/tierwise.db").close()
    key = KeyClient([proxy], budget_usd=5.5)
    with proxy:
        assert count_statuses(key.post_concurrently(30, max_tokens=1000)) == {200: 5, 429: 25}
    with Proxy(tmp_path, None) as restarted:
        key.clients = [restarted.create_client(key.secret)]
        assert key.post(max_tokens=1000).status_code == 429
        assert key.wait_for_ledger(5).budget.spent_usd == pytest.approx(5 * (1 + PROMPT_USD))


def test_exhausted_budget_is_not_retried_and_can_be_raised(create_key_client, replicas, upstream):
    key = create_key_client(budget_usd=0.01, budget_per="month")
    refused = replicas[0].get_metric("tierwise_refused_total", status="429") or 0
    sdk = replicas[0].openai.with_options(api_key=key.secret, max_retries=3)
    with pytest.raises(openai.RateLimitError, match=r"has \$0.0100 left.* starts again") as error:
        sdk.chat.completions.create(model="large", messages=[{"role": "user", "content": "Hi"}])
    assert error.value.code == "insufficient_quota"
    assert replicas[0].get_metric("tierwise_refused_total", status="429") == refused + 1
    assert key.post(model="free").is_success
    assert "max_tokens" not in upstream.get_requests("free")[0].body
    keys.update_key(key.database, key.name, {"budget_usd": 10})
    wait_until(lambda: key.post().is_success)


def test_missing_token_limit_is_derived_from_budget(create_key_client, upstream):
    upstream.set_script(
        "small", lambda received: build_longest_response(received, logprob=LOW_LOGPROB, delay_s=0)
    )
    upstream.set_script("large", build_longest_response)
    key = create_key_client(budget_usd=6)
    first, second, third = (key.post(model="auto") for _ in range(3))
    assert first.headers["x-tierwise-max-tokens"] == "4096"
    assert 1000 < int(second.headers["x-tierwise-max-tokens"]) < 1400
    assert third.status_code == 429
    assert 5.9 < key.wait_for_ledger(2).spent_usd <= 6


def test_budget_applies_to_other_dialects(create_key_client, upstream):
    upstream.set_script("large", build_longest_response)
    key = create_key_client(budget_usd=1)
    statuses = [
        key.clients[0].post(path, json={"model": "large", **body}).status_code
        for path, body in (
            ("/v1/responses", {"input": "Hi"}),
            ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}),
            ("/v1/embeddings", {"input": "Hi" * 500}),
        )
    ]
    assert statuses == [200, 429, 429]
    assert 0.9 < key.wait_for_ledger(1).spent_usd <= 1


def test_vote_calls_stay_within_budget(create_key_client, upstream):
    upstream.set_script("small", build_longest_response)
    upstream.set_script("large", build_longest_response)
    key = create_key_client(budget_usd=1.2)  # one draft and the last tier, but no second sample
    response = key.post(model="voted", max_tokens=1000)
    assert response.headers["x-tierwise-tier"] == "large"
    assert key.wait_for_ledger(1).spent_usd <= 1.2
    response = create_key_client(budget_usd=5).post(model="voted", max_tokens=1000)
    assert response.headers["x-tierwise-tier"] == "small"


def test_unused_reservation_is_released_for_every_ending(create_key_client, upstream):
    key = create_key_client(budget_usd=1.5)  # no two of these can be reserved at once
    upstream.set_script(
        "large",
        ScriptedResponse(),
        ScriptedFailure(400),
        ScriptedStream(build_chunk({"content": "Hello"}), 60),
        ScriptedResponse(),
    )
    assert [key.post(max_tokens=1000).status_code for _ in range(2)] == [200, 400]
    body = {"model": "large", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    with key.clients[0].stream("POST", "/v1/chat/completions", json=body) as abandoned:
        next(abandoned.iter_raw())
    assert key.post(max_tokens=1000, stream=True).is_success
    status = key.wait_for_ledger(4)
    assert status.budget.spent_usd == pytest.approx(status.spent_usd)


def test_request_rate_limit_is_shared_across_replicas(create_key_client):
    key = create_key_client(requests_per_minute=7)
    wait_for_rate_window()
    responses = key.post_concurrently(20)
    assert count_statuses(responses) == {200: 7, 429: 13}
    refusal = next(response for response in responses if response.status_code == 429)
    assert refusal.json()["error"]["code"] == "rate_limit_exceeded"
    assert 1 <= int(refusal.headers["retry-after"]) <= 60
    assert "x-should-retry" not in refusal.headers


def test_token_rate_limit_counts_actual_usage(create_key_client):
    key = create_key_client(tokens_per_minute=500)
    assert key.post(max_tokens=600).headers["x-should-retry"] == "false"
    wait_for_rate_window()
    # Each reserves 203 and uses 101.
    assert [key.post(max_tokens=200).status_code for _ in range(4)] == [200, 200, 200, 429]


def test_budget_is_exact_while_redis_is_suspended(create_key_client, upstream, redis, replicas):
    upstream.set_script("large", build_longest_response)
    key = create_key_client(budget_usd=3.5)
    assert key.post(max_tokens=1000).is_success
    with redis.suspend_server():
        assert count_statuses(key.post_concurrently(10, max_tokens=1000)) == {200: 2, 429: 8}
        assert key.post(model="cached", max_tokens=10).is_success
        wait_until(lambda: replicas[0].get_metric("tierwise_redis_down") == 1)


def test_budget_is_exact_while_database_is_suspended(create_key_client, upstream, postgres):
    upstream.set_script("large", build_longest_response)
    key = create_key_client(budget_usd=3.5)
    assert key.post(max_tokens=1000).is_success
    with postgres.suspend_server():
        assert count_statuses(key.post_concurrently(10, max_tokens=1000)) == {200: 2, 429: 8}
    assert key.wait_for_ledger(3).budget.spent_usd == pytest.approx(3 * (1 + PROMPT_USD))


def test_replicas_enforce_remaining_budget_without_stores(
    create_key_client, upstream, postgres, redis, replicas
):
    upstream.set_script("large", build_longest_response)
    key = create_key_client(budget_usd=4.5)
    assert key.post(max_tokens=1000).is_success and key.post(max_tokens=1000).is_success
    key.wait_for_ledger(2)
    with redis.suspend_server():
        postgres.stop()
        try:
            served = sum(key.post(max_tokens=1000).is_success for _ in range(10))
            wait_until(lambda: replicas[0].get_metric("tierwise_limits_shared") == 0)
        finally:
            postgres.start()
    # Two each; or three, for a replica that had not yet synced the other's last request.
    assert served in (4, 5)
    total_usd = pytest.approx((2 + served) * (1 + PROMPT_USD))
    wait_until(lambda: key.get_status().budget.spent_usd == total_usd)
