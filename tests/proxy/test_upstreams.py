import gzip
import json
import time

import brotli
import pytest
from aiohttp import web

from tests.proxy.conftest import PROVIDER_KEY
from tests.support.proxy import wait_until
from tests.support.scripted import LOW_LOGPROB, ScriptedFailure, ScriptedResponse


@pytest.mark.parametrize("stream", [False, True])
def test_failed_last_tier_returns_its_error_instead_of_draft(proxy, upstream, stream):
    upstream.set_script("small", ScriptedResponse("a poor draft", LOW_LOGPROB))
    upstream.set_script("large", ScriptedFailure(529, "Overloaded"))
    response = proxy.post(stream=stream)
    assert (response.status_code, response.json()["error"]["message"]) == (529, "Overloaded")
    assert len(upstream.get_requests("large")) == 2
    entry = proxy.wait_for_details(response).request
    assert (entry.ending, entry.top_tier_usd) == ("failed", 0)
    assert entry.cost_usd > 0
    upstream.set_script("large", ScriptedResponse())
    assert proxy.post().status_code == 200


def test_retry_honors_retry_after(proxy, upstream):
    call_times = []

    def record_call_time(step):
        return lambda received: call_times.append(time.monotonic()) or step

    upstream.set_script(
        "large",
        record_call_time(ScriptedFailure(429, headers={"retry-after": "1"})),
        record_call_time(ScriptedResponse()),
    )
    assert proxy.post(model="large").status_code == 200
    assert call_times[1] - call_times[0] >= 0.99


def test_long_retry_after_is_forwarded_to_client(proxy, upstream):
    upstream.set_script("limited", ScriptedFailure(429, headers={"retry-after": "90"}))
    response = proxy.post(model="limited")
    assert (response.status_code, response.headers["retry-after"]) == (429, "90")
    assert proxy.post(model="via-limited").headers["x-tierwise-tier"] == "large"
    assert len(upstream.get_requests("limited")) == 1


def test_client_error_is_not_retried(proxy, upstream):
    upstream.set_script("large", ScriptedFailure(400, "context too long"))
    assert proxy.post(model="large").json()["error"]["message"] == "context too long"
    assert len(upstream.received) == 1


def test_failing_cheap_tier_opens_circuit(proxy, upstream):
    upstream.set_script("broken", ScriptedFailure(500))
    assert {proxy.post(model="via-broken").status_code for _ in range(8)} == {200}
    assert len(upstream.get_requests("broken")) == 5
    assert proxy.get_metric("tierwise_circuit_open", model="broken") == 1


def test_timeout_returns_504(proxy, upstream):
    upstream.set_script("slow", ScriptedResponse(delay_s=600))
    assert proxy.post(model="slow").status_code == 504
    wait_until(lambda: upstream.received[0].cancelled)


def test_logprobs_rejection_is_cached_and_reported(proxy, upstream):
    upstream.set_script(
        "no-logprobs",
        lambda received: (
            ScriptedFailure(403) if "logprobs" in received.body else ScriptedResponse()
        ),
    )
    responses = [proxy.post(model="via-no-logprobs") for _ in range(3)]
    assert {(r.status_code, r.headers["x-tierwise-tier"]) for r in responses} == {(200, "large")}
    assert (
        sum("logprobs" in received.body for received in upstream.get_requests("no-logprobs")) == 1
    )
    assert proxy.admin.get("/admin/status").json()["models"]["no-logprobs"]["logprobs_refused"]
    assert proxy.get_metric("tierwise_logprobs_refused", model="no-logprobs") == 1
    assert "logprobs_refused" in proxy.log


def test_connections_are_reused(proxy, upstream):
    peer_addresses = set()
    upstream.set_script(
        "large",
        lambda s: (
            peer_addresses.add(s.request.transport.get_extra_info("peername")) or ScriptedResponse()
        ),
    )
    for index in range(20):
        proxy.post(model="large", stream=bool(index % 2))
    assert len(peer_addresses) < 10


@pytest.mark.parametrize(("name", "compress"), [("gzip", gzip.compress), ("br", brotli.compress)])
def test_content_headers_match_decompressed_body(proxy, upstream, name, compress):
    def respond_compressed(received):
        body = compress(json.dumps(ScriptedResponse("compressed").build_body(received)).encode())
        headers = {"content-encoding": name}
        return web.Response(body=body, content_type="application/json", headers=headers)

    upstream.set_script("small", respond_compressed)
    response = proxy.post()
    assert response.json()["choices"][0]["message"]["content"] == "compressed"
    assert "content-encoding" not in response.headers
    assert int(response.headers["content-length"]) == len(response.content)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "echo",
    [
        ScriptedFailure(400, f"bad key {PROVIDER_KEY}"),
        ScriptedFailure(401, f"bad key {PROVIDER_KEY}"),
        ScriptedResponse(extra={"error": {"message": f"bad key {PROVIDER_KEY}"}}),
        lambda received: web.Response(status=404, text=f"<html>{PROVIDER_KEY}</html>"),
    ],
)
def test_echoed_provider_key_is_redacted(proxy, upstream, echo, stream):
    upstream.set_script("large", echo)
    response = proxy.post(model="large", stream=stream)
    assert upstream.received[0].request.headers["authorization"] == f"Bearer {PROVIDER_KEY}"
    assert response.status_code in (400, 404, 502)
    for text in (response.text, repr(proxy.wait_for_details(response)), proxy.log):
        assert "provider-secret" not in text
    upstream.set_script("large", ScriptedResponse())
    proxy.post(model="large")


@pytest.mark.parametrize(
    "cached",
    [{"prompt_tokens_details": {"cached_tokens": 900}}, {"prompt_cache_hit_tokens": 900}],
)
def test_cached_tokens_use_cached_input_price(proxy, upstream, cached):
    upstream.set_script(
        "large", ScriptedResponse(usage={"prompt_tokens": 1000, "completion_tokens": 10, **cached})
    )
    entry = proxy.wait_for_details(proxy.post(model="large")).request
    assert entry.cost_usd == pytest.approx((100 * 2 + 900 * 0.2 + 10 * 8) / 1e6)


def test_rejected_draft_is_billed(proxy, upstream):
    upstream.set_script("small", ScriptedResponse(logprob=LOW_LOGPROB))
    entry = proxy.wait_for_details(proxy.post()).request
    assert entry.top_tier_usd == pytest.approx((100 * 2 + 8) / 1e6)
    assert entry.cost_usd == pytest.approx((100 * 0.1 + 0.4 + 100 * 2 + 8) / 1e6)
    assert next((a.tier, a.reason) for a in entry.story.attempts) == ("small", "low_score")
