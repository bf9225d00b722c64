"""Cloud credentials, through the vendors' libraries, against servers that verify them."""

import asyncio
import base64
import hashlib
import hmac
import json
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, urlsplit

import pytest
from aiohttp import web
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from pydantic import ValidationError

from tests.dialects.wire import build_request
from tests.support.scripted import ScriptedFailure, ScriptedResponse
from tierwise.config.models import Model
from tierwise.core.commands import Call, CallPurpose
from tierwise.core.errors import UsageError
from tierwise.upstream import credentials
from tierwise.upstream.client import create_upstreams, validate_model
from tierwise.upstream.http import open_session

AWS_SECRET, AWS_SESSION_TOKEN = "test-secret-key", "test-session-token"
MESSAGE_BODY = {
    "type": "message",
    "content": [{"type": "text", "text": "4"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 5, "output_tokens": 1},
}


@pytest.fixture(autouse=True)
def isolate_credentials(upstream, monkeypatch, tmp_path):
    """Hide the developer's credentials, and disable every metadata lookup."""
    upstream.reset()
    for name in list(os.environ):
        if re.match("AWS_|AZURE_|GOOGLE_|CLOUD_ML_|ANTHROPIC_VERTEX|IDENTITY_|MSI_", name):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")


@pytest.fixture
def token_server():
    """Issues `token-number-N` for any request, and records the request's parameters."""
    state = SimpleNamespace(requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
            state.requests.append(parse_qs(form or urlsplit(self.path).query))
            token = {"access_token": f"token-number-{len(state.requests)}", "token_type": "Bearer"}
            expiry = {"expires_in": 3600, "expires_on": int(time.time()) + 3600}
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(token | expiry).encode())

        def do_GET(self):
            self.do_POST()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/token"
        yield state
        server.shutdown()


def send_calls(upstream, name, count=1, request=None, live=False, **settings):
    model = Model(**upstream.build_model(name, retries=0, **settings))
    call = Call(name, request or build_request("chat"), CallPurpose.ANSWER)

    async def run():
        async with open_session() as session:
            client = create_upstreams({name: model}, session)[name]
            send = client.open_stream if live else client.execute_call
            return await asyncio.gather(*(send(call) for _ in range(count)))

    return asyncio.run(run())


def respond_by_path(received):
    is_chat = received.request.path.endswith("/chat/completions")
    return ScriptedResponse() if is_chat else web.json_response(MESSAGE_BODY)


async def verify_signature(received):
    """Signature Version 4, computed without botocore."""
    request = received.request
    pattern = r"AWS4-HMAC-SHA256 Credential=TESTKEY/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    scope, names, signature = re.fullmatch(pattern, request.headers["authorization"]).groups()
    canonical_request = [
        *(request.method, quote(request.raw_path), ""),
        "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";")),
        *(names, hashlib.sha256(await request.read()).hexdigest()),
    ]
    digest = hashlib.sha256("\n".join(canonical_request).encode()).hexdigest()
    timestamp, key = request.headers["x-amz-date"], f"AWS4{AWS_SECRET}".encode()
    string_to_sign = f"AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n{digest}"
    for part in (timestamp[:8], "eu-west-1", "bedrock-mantle", "aws4_request", string_to_sign):
        key = hmac.digest(key, part.encode(), "sha256")
    if key.hex() != signature:
        return ScriptedFailure(403, f"Invalid signature for {canonical_request}")
    return respond_by_path


def set_aws_credentials(monkeypatch, secret=AWS_SECRET):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "TESTKEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    monkeypatch.setenv("AWS_SESSION_TOKEN", AWS_SESSION_TOKEN)


@pytest.mark.parametrize(
    ("name", "prompt_bytes"), [("openai.gpt-oss-120b", 2**21), ("anthropic.claude-sonnet-5-6", 9)]
)
def test_bedrock_request_is_signed(upstream, monkeypatch, name, prompt_bytes):
    set_aws_credentials(monkeypatch)
    upstream.set_script(name, verify_signature)
    request = build_request("chat", messages=[{"role": "user", "content": "x" * prompt_bytes}])
    [outcome] = send_calls(upstream, name, 1, request, provider="bedrock", region="eu-west-1")
    assert outcome.response.text == "4"


def test_rejected_signature_does_not_leak_session_token(upstream, monkeypatch):
    set_aws_credentials(monkeypatch, "another-secret")
    upstream.set_script("m", verify_signature)
    [outcome] = send_calls(upstream, "m", provider="bedrock", region="eu-west-1")
    assert outcome.failure.status == 403
    assert b"x-amz-security-token:[redacted]" in outcome.failure.body


def test_bedrock_prefers_bearer_token(upstream, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "bedrock-token")
    send_calls(upstream, "m", provider="bedrock")
    assert upstream.received[0].request.headers["authorization"] == "Bearer bedrock-token"


def test_missing_credentials_fail_the_call(upstream):
    [outcome] = send_calls(upstream, "m", provider="bedrock", region="eu-west-1")
    assert "credentials could not be obtained" in outcome.failure.message
    assert not upstream.received


@pytest.mark.parametrize(
    ("name", "live", "path"),
    [
        ("claude-x@1", False, "/v1/publishers/anthropic/models/claude-x@1:rawPredict"),
        ("claude-x@1", True, "/v1/publishers/anthropic/models/claude-x@1:streamRawPredict"),
        ("google/gemini-x", False, "/v1/endpoints/openapi/chat/completions"),
    ],
)
def test_vertex_uses_service_account_token(upstream, token_server, tmp_path, name, live, path):
    key = rsa.generate_private_key(65537, 2048)
    key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    account = {
        "type": "service_account",
        "project_id": "test-project",
        "client_email": "test@example.test",
        "token_uri": token_server.url,
        "private_key": key.private_bytes(*key_format, serialization.NoEncryption()).decode(),
    }
    (tmp_path / "google.json").write_text(json.dumps(account))
    for script_name in (name, None):
        upstream.set_script(script_name, respond_by_path)
    outcomes = send_calls(upstream, name, 3, live=live, provider="vertex")
    assert [outcome.response.text for outcome in outcomes] == ["4"] * 3

    [token_request] = token_server.requests
    signed, _, signature = token_request["assertion"][0].rpartition(".")
    signature = base64.urlsafe_b64decode(signature + "==")
    key.public_key().verify(signature, signed.encode(), padding.PKCS1v15(), hashes.SHA256())
    assert b"auth/cloud-platform" in base64.urlsafe_b64decode(signed.split(".")[1] + "==")
    received = upstream.received[0]
    assert received.request.path == path
    assert received.request.headers["authorization"] == "Bearer token-number-1"
    assert ("model" in received.body) != ("anthropic_version" in received.body)
    assert ("model" in received.body) == ("gemini" in name)


@pytest.mark.parametrize(
    ("base_path", "path", "resource"),
    [
        ("/openai/v1", "/openai/v1/chat/completions", "https://cognitiveservices.azure.com"),
        ("/anthropic/", "/anthropic/v1/messages", "https://ai.azure.com"),
    ],
)
def test_azure_uses_entra_token(upstream, token_server, monkeypatch, base_path, path, resource):
    # App Service's managed identity, whose endpoint is read from the environment.
    monkeypatch.setenv("IDENTITY_ENDPOINT", token_server.url)
    monkeypatch.setenv("IDENTITY_HEADER", "test-header")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
    upstream.set_script("m", respond_by_path)
    url = upstream.url.removesuffix("/v1") + base_path
    [outcome] = send_calls(upstream, "m", provider="azure", url=url)
    assert outcome.response.text == "4"
    assert token_server.requests[0]["resource"] == [resource]
    request = upstream.received[0].request
    assert (request.path, request.headers["authorization"]) == (path, "Bearer token-number-1")


def test_refresh_runs_in_background_and_failure_keeps_valid_value(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(credentials, "time", SimpleNamespace(time=lambda: clock.now))
    results, thread_ids = ["first", "second", None, None], set()

    def fetch_token():
        thread_ids.add(threading.get_ident())
        if (token := results.pop(0)) is None:
            raise OSError("unreachable")
        return token, clock.now + 3600

    async def run():
        cached = credentials.RefreshingValue("m", fetch_token)
        values = [await cached.get_value()]
        for _ in range(2):
            clock.now += 3601 - credentials.REFRESH_MARGIN_S
            values.append(await cached.get_value())
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
            values.append(await cached.get_value())
        clock.now += 3600
        with pytest.raises(credentials.CredentialError, match="OSError"):
            await cached.get_value()
        return values

    assert asyncio.run(run()) == ["first", "first", "second", "second", "second"]
    assert threading.get_ident() not in thread_ids


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setattr(credentials, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"install `tierwise\[bedrock\]`, or set AWS_BEARER"):
        validate_model("m", Model(provider="bedrock", model="m", region="us-east-1"))


@pytest.mark.parametrize(
    ("provider", "name", "region", "expected_url"),
    [
        ("bedrock", "anthropic.claude-sonnet-5-6", "r1", "bedrock-mantle.r1.api.aws/anthropic/v1"),
        ("bedrock", "openai.gpt-6-luna", "r1", "bedrock-mantle.r1.api.aws/openai/v1"),
        ("vertex", "claude-sonnet-5-6", "r1", "r1-aiplatform.googleapis.com/v1/projects/p/"),
        ("vertex", "google/gemini-2.5-flash", "global", "aiplatform.googleapis.com/v1/projects/"),
    ],
)
def test_default_url_and_price(monkeypatch, provider, name, region, expected_url):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
    model = Model(provider=provider, model=name, region=region)
    assert model.url.startswith(f"https://{expected_url}")
    validate_model("m", model)  # fetches no credential


def test_missing_region_is_reported():
    with pytest.raises(ValidationError, match=r"add `region`, or set .* AWS_REGION"):
        Model(provider="bedrock", model="m")
