import gzip
import json
from compression import zstd

import jsonschema_rs
import pytest

from tests.support.scripted import ScriptedResponse

MESSAGES = [{"role": "user", "content": "Hello"}]
VALID_BODY = json.dumps({"model": "auto", "messages": MESSAGES}).encode()
COMPRESSORS = [("gzip", gzip.compress), ("zstd", zstd.compress)]


def post_body(proxy, body, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return proxy.http.post("/v1/chat/completions", content=body, headers=headers)


def get_error_message(response, expected_status):
    assert response.status_code == expected_status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


def build_body(**fields):
    return json.dumps({"model": "auto", "messages": MESSAGES, **fields}).encode()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"model": "auto", ', "not a JSON object"),
        (b'{"model": "auto", "user": "\xff"}', "not a JSON object"),
        (b'{"messages": []}', "'model'"),
        (b'{"model": "auto"}', "'messages'"),
        (build_body(messages=[]), "'messages'"),
        (build_body(messages="hello"), "'messages'"),
        (build_body(messages=[{"content": "no role"}]), "role"),
        (build_body(model=7), "'model'"),
        (build_body(stream="yes"), "'stream'"),
        (build_body(n=0), "'n'"),
        (build_body(temperature=float("nan")), "not a JSON object"),
        (build_body(max_tokens="many"), "'max_tokens'"),
        (build_body(tierwise={"test": "x"}), "'tierwise'"),
        (b'{"model": "auto", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "limit of 64"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_invalid_body_gets_400_with_cause_and_no_upstream_call(proxy, upstream, body, cause):
    assert cause in get_error_message(post_body(proxy, body), 400)
    assert not upstream.received


def test_gate_failure_escalates_to_last_tier(proxy, upstream):
    upstream.set_script("small", ScriptedResponse("Not JSON."))
    response = post_body(proxy, build_body(response_format={"x": 7}).replace(b"7", b"1e999"))
    assert (response.status_code, response.headers["x-tierwise-reason"]) == (200, "gate_failed")
    assert [call.model for call in proxy.wait_for_details(response).request.story.calls] == [
        "small",
        "large",
    ]


def test_lone_surrogate_becomes_replacement_character(proxy, upstream):
    messages = [{"role": "user", "content": "\ude42 🙂 \\ud83d \ud83d🙂 \\\ud83d"}]
    assert post_body(proxy, build_body(messages=messages)).status_code == 200
    assert upstream.received[0].question == "\ufffd 🙂 \\ud83d \ufffd🙂 \\\ufffd"


def test_brackets_in_strings_do_not_count_as_nesting(proxy):
    assert proxy.post('\\"[{' * 500).status_code == 200


def test_byte_order_mark_is_ignored(proxy):
    assert post_body(proxy, b"\xef\xbb\xbf" + VALID_BODY).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_oversized_body_gets_413(proxy, chunked):
    body = build_body(user="x" * 2**20)
    assert "1048576 bytes" in get_error_message(
        post_body(proxy, iter([body]) if chunked else body), 413
    )


@pytest.mark.parametrize(("name", "compress"), COMPRESSORS)
def test_compressed_body_is_decoded_within_limit(proxy, name, compress):
    assert post_body(proxy, compress(VALID_BODY), content_encoding=name).status_code == 200
    assert "limit" in get_error_message(
        post_body(proxy, compress(b" " * 2**26), content_encoding=name), 413
    )
    assert name in get_error_message(
        post_body(proxy, compress(VALID_BODY)[:-6], content_encoding=name), 400
    )
    assert name in get_error_message(post_body(proxy, VALID_BODY, content_encoding=name), 400)


def test_unsupported_encoding_path_and_method_share_error_format(proxy):
    assert "'br'" in get_error_message(post_body(proxy, VALID_BODY, content_encoding="br"), 415)
    assert "/chat/completions" in get_error_message(proxy.http.post("/chat/completions"), 404)
    get_error_message(proxy.http.post("/v1/chat/completions%0A"), 404)
    assert "GET" in get_error_message(proxy.http.get("/v1/chat/completions"), 405)


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example"},
        {"host": "localhost.example:8080"},
        {"origin": "https://page.example"},
        {"origin": "http://localhost:3000"},
        {"origin": "null"},
    ],
)
def test_keyless_proxy_rejects_foreign_host_and_origin(proxy, upstream, headers):
    get_error_message(post_body(proxy, VALID_BODY, **headers), 403)
    for path in ("/v1/models", "/admin/status", "/metrics"):
        get_error_message(proxy.http.get(path, headers=headers), 403)
    assert not upstream.received


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:8080", "[::1]:8080"])
def test_loopback_hosts_are_accepted(proxy, host):
    assert post_body(proxy, VALID_BODY, host=host).status_code == 200


def test_openapi_schema_validates_chat_request(proxy):
    operation = proxy.http.get("/openapi.json").json()["paths"]["/v1/chat/completions"]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    assert jsonschema_rs.is_valid(schema, json.loads(VALID_BODY))
    assert not jsonschema_rs.is_valid(schema, {"model": "auto", "messages": []})
