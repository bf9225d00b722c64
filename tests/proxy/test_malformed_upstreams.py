import gzip

import pytest
from aiohttp import web

from tests.support.scripted import ScriptedFailure, ScriptedResponse, ScriptedStream, build_chunk
from tierwise.core.response import Usage

QUESTION, RESPONSE_TEXT = "q" * 400, "a" * 40


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "completion", "cached", "expected_usage"),
    [
        (-1, -1, 0, (100, 10, 0)),
        (0, 0, 0, (100, 10, 0)),
        (70, 0, 0, (70, 10, 0)),
        (70, 2**32 - 1, 0, (70, 10, 0)),
        (10**30, 12, 0, (100, 12, 0)),
        (70, 12, -5, (70, 12, 0)),
        (70, 12, 900, (970, 12, 900)),
    ],
)
def test_invalid_token_count_is_estimated_and_response_is_served(
    proxy, upstream, stream, prompt, completion, cached, expected_usage
):
    usage = {"prompt_tokens": prompt, "completion_tokens": completion}
    upstream.set_script(
        "large",
        ScriptedResponse(
            RESPONSE_TEXT, usage=usage | {"prompt_tokens_details": {"cached_tokens": cached}}
        ),
    )
    response = proxy.post(QUESTION, "large", stream=stream)
    assert RESPONSE_TEXT in response.text
    (call,) = proxy.wait_for_details(response).request.story.calls
    assert call.usage == Usage(*expected_usage, estimated=True)


def test_sse_comments_do_not_reset_stream_timeout(proxy, upstream):
    upstream.set_script(
        "slow", ScriptedStream(build_chunk({"content": "Once"}), *[b": processing\n\n", 0.2] * 1000)
    )
    assert "did not answer in time" in proxy.post("Hi", "slow", stream=True).text


def test_oversized_decompressed_response_is_retried(proxy, upstream):
    compressed_body = gzip.compress(b" " * 2**20) * 1024
    headers = {"content-encoding": "gzip", "content-type": "application/json"}
    upstream.set_script(
        "middle",
        lambda received: web.Response(body=compressed_body, headers=headers),
        ScriptedResponse(),
    )
    assert proxy.post("Hi", "middle").status_code == 200
    assert len(upstream.received) == 2


def test_oversized_event_aborts_stream(proxy, upstream):
    upstream.set_script(
        "large",
        ScriptedStream(build_chunk({"content": "Once"}), b"data: ", *[b"x" * 2**20] * 20, 600),
    )
    assert "event is larger than" in proxy.post("Hi", "large", stream=True).text


def test_out_of_range_retry_after_is_ignored(proxy, upstream):
    invalid_headers = {"retry-after": f"Mon, 04 Jan {10**30} 00:00:00 GMT"}
    upstream.set_script("large", ScriptedFailure(429, headers=invalid_headers), ScriptedResponse())
    assert proxy.post("Hi", "large").status_code == 200
