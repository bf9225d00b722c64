"""The official SDKs, through one real proxy, against a simulated provider."""

import hashlib
import http.client
import time
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from tests.api.passthrough.provider import DOWNLOAD_CHUNK, DOWNLOAD_CHUNK_COUNT, SimulatedProvider
from tests.support.proxy import Proxy, run_tierwise, wait_until, write_config
from tierwise.dialects.provenance import UNSTORED_ISSUER, encode_response_id

# The OpenAI SDK marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

CLIENT_KEY, OPENAI_KEY, ANTHROPIC_KEY = "client-secret", "openai-secret", "anthropic-secret"
MESSAGES = [{"role": "user", "content": "What is 2 + 2?"}]
AUDIO_FILE = ("a.wav", b"audio")
KEY_OPTIONS = {
    "plain": (),
    "granted": ("--shared", "files"),
    "also-granted": ("--shared", "files"),
    "limited": ("--route", "gpt-4.1*", "--route", "whisper-?", "--shared", "batches"),
    "pinned": ("--route", "gpt-4.1-2025-04-14"),
    "budget": ("--budget", "0.02", "--shared", "batches"),
    "throttled": ("--tpm", "100"),
}


@pytest.fixture(scope="module")
def running_provider():
    with SimulatedProvider() as provider:
        yield provider


@pytest.fixture
def provider(running_provider):
    running_provider.requests.clear()
    return running_provider


@pytest.fixture(scope="module")
def proxy(running_provider, tmp_path_factory):
    url, price = running_provider.url, {"input": 2, "output": 8}
    storing = {"url": f"{url}/second/v1", "api": "responses", "price": price}
    config = {
        "models": {
            "large": {"url": f"{url}/routed/v1", "model": "large-id", "price": price},
            "small": {"url": f"{url}/routed/v1", "model": "small-id", "price": price},
            "stored-small": {**storing, "model": "stored-small-id"},
            "stored-large": {**storing, "model": "stored-large-id"},
        },
        "routes": {
            "gpt-4.1*": {"tiers": ["large"]},
            "gpt-4.1-mini*": {"tiers": ["small"]},
            "stored": {
                "tiers": [
                    {"model": "stored-small", "signal": "ungated", "threshold": 0},
                    "stored-large",
                ],
                "audit": {"rate": 1e-9},
            },
        },
        "cache": {"routes": ["gpt-4.1-mini*"]},
        "passthrough": [
            {"provider": "openai", "url": f"{url}/openai/v1"},
            {"provider": "anthropic", "url": f"{url}/anthropic/v1"},
        ],
    }
    proxy = Proxy(
        tmp_path_factory.mktemp("gateway"),
        config,
        TIERWISE_API_KEY=CLIENT_KEY,
        TIERWISE_ADMIN_KEY="admin-secret",
        OPENAI_API_KEY=OPENAI_KEY,
        ANTHROPIC_API_KEY=ANTHROPIC_KEY,
    )
    proxy.secrets = {}
    for name, options in KEY_OPTIONS.items():
        result = proxy.run("keys", "create", name, *options)
        assert result.returncode == 0, result.stderr
        proxy.secrets[name] = result.stdout.strip()
    with proxy:
        yield proxy


def create_openai(proxy, key_name):
    return proxy.openai.with_options(api_key=proxy.secrets[key_name])


def create_azure(proxy, **options):
    return openai.AzureOpenAI(
        azure_endpoint=proxy.url,
        api_key=CLIENT_KEY,
        api_version="2025-04-01-preview",
        max_retries=0,
        **options,
    )


def read_entry(proxy, response):
    return proxy.wait_for_details(response).request


def read_peak_memory(proxy):
    status = Path(f"/proc/{proxy.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@pytest.mark.parametrize(
    ("name", "route", "model_id"),
    [
        ("gpt-4.1-2025-04-14", "gpt-4.1*", "large-id"),
        ("gpt-4.1", "gpt-4.1*", "large-id"),
        ("gpt-4.1-mini-2025-04-14", "gpt-4.1-mini*", "small-id"),
    ],
)
def test_longest_pattern_selects_route(proxy, provider, name, route, model_id):
    response = proxy.post(model=name).raise_for_status()
    assert [request.body["model"] for request in provider.requests] == [model_id]
    assert read_entry(proxy, response).route == route
    assert proxy.get_metric("tierwise_requests_total", route=route)
    assert proxy.get_metric("tierwise_requests_total", route=name) is None


def test_cache_applies_to_pattern_route(proxy):
    responses = [proxy.post("cached", model="gpt-4.1-mini") for _ in range(2)]
    assert [response.headers["x-tierwise-cache"] for response in responses] == ["miss", "hit"]


def test_model_list_has_usable_names_and_respects_keys(proxy):
    names = [model.id for model in proxy.openai.models.list()]
    assert {"gpt-4.1", "gpt-4.1-mini", "large", "openai-listed", "anthropic-listed"} <= set(names)
    assert not any("*" in name for name in names)
    pinned = create_openai(proxy, "pinned")
    assert [model.id for model in pinned.models.list()] == ["gpt-4.1-2025-04-14"]
    for name in ("gpt-4.1-2025-04-14", "openai-listed"):
        assert proxy.openai.models.retrieve(name).id == name
    for client, name in ((proxy.openai, "absent"), (pinned, "openai-listed"), (pinned, "gpt-4.1")):
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve(name)


@pytest.mark.parametrize("stream", [False, True])
def test_unlisted_model_is_sent_and_billed(proxy, provider, stream):
    response = proxy.post(model="gpt-4o-2024-08-06", stream=stream, custom=1).raise_for_status()
    (request,) = provider.requests
    assert (request.path, request.body["custom"]) == ("/openai/v1/chat/completions", 1)
    assert request.body["model"] == "gpt-4o-2024-08-06"
    entry = read_entry(proxy, response)
    assert (entry.route, entry.estimated) == ("passthrough/gpt-4o", False)
    assert entry.cost_usd == pytest.approx((1000 * 2.5 + 500 * 10) / 1e6)


def test_unknown_model_names_share_one_metric_label(proxy):
    entries = [read_entry(proxy, proxy.post(model=f"custom-{index}")) for index in range(2)]
    assert {(entry.route, entry.tier, entry.cost_usd) for entry in entries} == {
        ("passthrough", "passthrough", 0)
    }
    assert "custom-" not in proxy.admin.get("/metrics").text


def test_openai_sdk_calls(proxy, provider):
    client = proxy.openai.with_options(organization="org_client", default_query={"key": CLIENT_KEY})
    instruct = {"model": "gpt-3.5-turbo-instruct", "prompt": "2 + 2 ="}
    assert client.completions.create(**instruct).choices[0].text == "4"
    assert len(list(client.completions.create(**instruct, stream=True))) == 3
    assert client.embeddings.create(model="text-embedding-3-small", input="a").data[0].embedding
    assert client.moderations.create(input="a").results[0].flagged is False
    assert len(client.images.generate(prompt="a").data[0].b64_json) == 2**20
    assert client.images.edit(model="gpt-image-1", prompt="a", image=("a.png", b"png")).data
    assert client.audio.speech.create(model="tts-1", voice="a", input="a").read() == b"\xff\0audio"
    assert client.audio.transcriptions.create(model="whisper-1", file=AUDIO_FILE).text == "hello"
    assert client.files.list(limit=2).data == []
    assert provider.requests[-1].query == {"limit": "2"}
    assert client.files.delete("file-1").id == "files_1"
    assert client.uploads.parts.create("upload_1", data=b"part").id == "uploads_1"
    batch = {"input_file_id": "f", "endpoint": "/v1/responses", "completion_window": "24h"}
    assert client.batches.create(**batch).id == client.batches.cancel("batch_1").id == "batches_1"
    assert client.conversations.create().id == "conversations_1"
    assert client.responses.input_tokens.count(model="gpt-4o", input="a").input_tokens == 7
    response = client.responses.create(model="gpt-4o", input="a", background=True)
    assert client.responses.retrieve(response.id).output_text == "4"
    assert client.responses.cancel(response.id).id == "resp_openai"
    for request in provider.requests:
        assert request.headers["authorization"] == f"Bearer {OPENAI_KEY}"
        assert "openai-organization" not in request.headers
        assert CLIENT_KEY not in repr(request)


@pytest.mark.parametrize("options", [{}, {"azure_deployment": "gpt-4.1-prod"}])
def test_azure_sdk_calls(proxy, provider, options):
    client = create_azure(proxy, **options)
    name = "ignored" if options else "gpt-4.1-prod"
    assert client.chat.completions.create(model=name, messages=MESSAGES).model == "large-id"
    assert list(client.chat.completions.create(model=name, messages=MESSAGES, stream=True))
    assert client.responses.create(model="gpt-4.1", input="a").output_text == "4"
    assert client.audio.transcriptions.create(model=name, file=AUDIO_FILE).text == "hello"
    form = provider.requests[-1]
    assert (form.form_names, form.body["model"]) == (["model", "file"], "gpt-4.1-prod")
    assert client.files.create(file=("a.jsonl", b"{}"), purpose="batch").id == "files_1"
    assert "gpt-4.1" in [model.id for model in client.models.list()]
    assert not any("api-version" in r.query or CLIENT_KEY in repr(r) for r in provider.requests)


def test_azure_paths_without_sdk(proxy):
    path = "/openai/deployments/large/chat/completions?api-version=2024-10-21"
    assert proxy.http.post(path, json={"messages": MESSAGES}).json()["model"] == "large-id"
    client = proxy.openai.with_options(base_url=f"{proxy.url}/openai/v1")
    assert client.chat.completions.create(model="small", messages=MESSAGES).model == "small-id"
    assert client.moderations.create(input="a").results


def test_anthropic_sdk_calls(proxy, provider):
    client = anthropic.Anthropic(base_url=proxy.url, api_key=CLIENT_KEY, max_retries=0)
    request = {"model": "claude-sonnet-5-6", "messages": MESSAGES}
    assert client.messages.create(**request, max_tokens=9).content[0].text == "4"
    assert client.messages.count_tokens(**request).input_tokens == 7
    assert client.beta.files.upload(file=("a.txt", b"a")).id == "files_1"
    batch = client.messages.batches.create(requests=[{"custom_id": "a", "params": request}])
    assert [result.custom_id for result in client.messages.batches.results(batch.id)] == ["a"]
    for recorded in provider.requests:
        assert recorded.path.startswith("/anthropic/v1/")
        assert recorded.headers["authorization"] == f"Bearer {ANTHROPIC_KEY}"
        assert CLIENT_KEY not in repr(recorded)


def test_marked_response_id_reaches_its_issuer(proxy, provider):
    client = proxy.openai
    response_id = client.responses.create(model="stored", input="a").id
    assert response_id.startswith("resp_tw")
    assert client.responses.retrieve(response_id).id == response_id
    assert provider.requests[-1].path == "/second/v1/responses/resp_second"
    (event,) = client.responses.retrieve(response_id, stream=True)
    assert event.response.id == response_id
    client.responses.compact(model="stored", previous_response_id=response_id)
    expected = {"model": "stored-large-id", "previous_response_id": "resp_second"}
    assert provider.requests[-1].body == expected


def test_background_request_goes_to_last_tier(proxy, provider):
    response_id = proxy.openai.responses.create(model="stored", input="a", background=True).id
    expected = {"model": "stored-large-id", "input": "a", "background": True}
    assert [request.body for request in provider.requests] == [expected]
    assert proxy.openai.responses.retrieve(response_id).output_text == "4"


def test_unmarked_response_id_is_found_at_any_account(proxy):
    response_id = proxy.openai.responses.create(model="stored-large", input="a").id
    assert proxy.openai.responses.retrieve(response_id).id == response_id == "resp_second"
    for absent_id in ("resp_absent", encode_response_id(UNSTORED_ISSUER, "resp_second")):
        with pytest.raises(openai.NotFoundError):
            proxy.openai.responses.retrieve(absent_id)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak RSS")
def test_100_mb_transfers_use_bounded_memory(proxy, provider, tmp_path):
    path, client = tmp_path / "large.bin", proxy.openai
    path.write_bytes(DOWNLOAD_CHUNK * DOWNLOAD_CHUNK_COUNT)
    expected_digest = hashlib.sha256(path.read_bytes()).hexdigest()
    client.audio.transcriptions.create(model="whisper-1", file=AUDIO_FILE)  # loads the catalog
    initial_peak = read_peak_memory(proxy)
    with path.open("rb") as file:
        client.files.create(file=file, purpose="batch")
        client.audio.transcriptions.create(model="whisper-1", file=file)
    assert [request.body["file"] for request in provider.requests[1:]] == [expected_digest] * 2
    assert hashlib.sha256(client.files.content("large").read()).hexdigest() == expected_digest
    assert read_peak_memory(proxy) - initial_peak < 16 * 2**20


def test_chunked_upload_is_relayed(proxy, provider):
    chunks = iter([b'{"a"', b": 1}"])
    proxy.http.post("/v1/uploads", content=chunks).raise_for_status()
    assert provider.requests[-1].body == {"a": 1}


def test_client_disconnect_closes_upstream_request(proxy, provider):
    with proxy.http.stream("GET", "/v1/files/large/content") as response:
        next(response.iter_bytes())
    wait_until(lambda: provider.requests[-1].is_cancelled)
    assert read_entry(proxy, response).ending == "cancelled"


def test_truncated_download_is_not_reported_as_complete(proxy):
    with pytest.raises(httpx.RemoteProtocolError):
        proxy.http.get("/v1/files/truncated/content")


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/v1/organization/admin_api_keys"),
        ("GET", "/v1/files/../organization/users"),
        ("GET", "/v1/files/%2e%2e/organization/users"),
        ("GET", "/v1/files/..%2Forganization%2Fusers"),
        ("GET", "/v1/files/%252e%252e%252Forganization"),
        ("GET", "/v1/files/..;/content"),
        ("GET", "/v1/files/a%5C..%5C..%5Corganization"),
        ("GET", "/v1/files/a%3Fb"),
        ("GET", "/v1/files/a%0A"),
        ("GET", "/openai/deployments/a/../../organization/users"),
        ("GET", "/openai/deployments"),
        ("GET", "/v1/models/..%2Forganization"),
        ("POST", "/v1/fine_tuning/jobs"),
        ("POST", "/v1/realtime/client_secrets"),
        ("DELETE", "/v1/models/ft:a"),
        ("PUT", "/v1/files/a"),
    ],
)
def test_unlisted_path_never_reaches_provider(proxy, provider, method, path):
    connection = http.client.HTTPConnection("127.0.0.1", proxy.port)  # sends the path verbatim
    connection.request(method, path, headers={"authorization": f"Bearer {CLIENT_KEY}"})
    assert connection.getresponse().status in (404, 405)
    connection.close()
    assert provider.requests == []


def test_only_listed_response_headers_are_forwarded(proxy):
    headers = proxy.http.get("/v1/files").headers
    assert headers["x-request-id"] == "req_1"
    assert not {"set-cookie", "openai-organization"} & set(headers)


@pytest.mark.parametrize(("status", "expected_status"), [(429, 429), (401, 502), (307, 502)])
def test_provider_error_hides_provider_key(proxy, provider, status, expected_status):
    response = proxy.http.get(f"/v1/files/{status}")
    assert (response.status_code, len(provider.requests)) == (expected_status, 1)
    assert OPENAI_KEY not in response.text
    if status == expected_status:
        assert response.json()["error"] == {"message": "Rejected Bearer [redacted]", "code": "own"}
        assert response.headers["retry-after"] == "7"
    assert read_entry(proxy, response).ending == "failed"


def test_shared_resources_need_grant(proxy, provider):
    assert proxy.create_client("wrong").get("/v1/files").status_code == 401
    plain, granted = create_openai(proxy, "plain"), create_openai(proxy, "granted")
    with pytest.raises(openai.PermissionDeniedError, match="--shared files"):
        plain.files.list()
    with pytest.raises(openai.PermissionDeniedError, match="--shared batches"):
        granted.batches.list()
    with pytest.raises(openai.PermissionDeniedError, match="--shared responses"):
        granted.responses.retrieve("resp_openai")
    assert provider.requests == []
    assert granted.files.list().data == []
    assert "shared files" in proxy.run("keys", "list").stdout


def test_route_limit_applies_to_every_endpoint(proxy, provider):
    client = proxy.create_client(proxy.secrets["limited"])
    trailing_model = [
        ("model", (None, "whisper-1")),
        ("file", ("a.wav", bytes(2**19))),
        ("model", (None, "gpt-4o-transcribe")),
    ]
    responses = [
        client.post("/v1/chat/completions", json={"model": "gpt-4o", "messages": MESSAGES}),
        client.post("/v1/responses", json={"model": "gpt-4o", "input": "a", "background": True}),
        client.post("/v1/completions", json={"model": "large", "prompt": "a"}),
        client.post("/openai/deployments/dall-e-3/images/generations", json={"model": "gpt-4.1"}),
        client.post("/v1/audio/transcriptions", files=trailing_model),
        client.post("/v1/images/generations", json={"prompt": "a"}),
        client.post("/v1/batches", json={}),
    ]
    assert [response.status_code for response in responses] == [404] * 5 + [403] * 2
    assert provider.requests == []
    client.post("/v1/audio/transcriptions", files=trailing_model[::-1]).raise_for_status()
    assert provider.requests[-1].form_names == ["model", "file"]
    assert provider.requests[-1].body["model"] == "whisper-1"


def test_key_may_name_one_match_of_pattern(proxy):
    client = create_openai(proxy, "pinned")
    assert client.chat.completions.create(model="gpt-4.1-2025-04-14", messages=MESSAGES).choices
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="gpt-4.1", messages=MESSAGES)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/chat/completions", {"model": "custom", "messages": MESSAGES}),
        ("/completions", {"model": "custom", "prompt": "a"}),
        ("/responses", {"model": "gpt-4o", "input": "a", "background": True}),
        ("/images/generations", {"model": "gpt-image-1", "prompt": "a"}),
        ("/audio/speech", {"model": "gpt-4o-mini-tts", "input": "a"}),
        ("/batches", {}),
    ],
)
def test_budget_refuses_unpriced_request(proxy, provider, path, body):
    response = proxy.create_client(proxy.secrets["budget"]).post(f"/v1{path}", json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (403, "unpriced_request")
    assert provider.requests == []


def test_budget_is_charged_and_enforced(proxy, provider):
    client = create_openai(proxy, "budget")
    client.audio.speech.create(model="tts-1", voice="a", input="a" * 600)  # $0.009
    client.chat.completions.create(model="gpt-4o", messages=MESSAGES, max_tokens=500)  # $0.0075
    client.moderations.create(model="omni-moderation-latest", input="a")
    with pytest.raises(openai.RateLimitError, match=r"\$0\.0035\d* left"):
        client.completions.create(
            model="gpt-3.5-turbo-instruct", prompt=["a", "b"], max_tokens=500, n=2
        )
    assert len(provider.requests) == 3


def test_token_rate_limit_applies(proxy, provider):
    with pytest.raises(openai.RateLimitError, match="100 tokens a minute"):
        create_openai(proxy, "throttled").completions.create(model="a", prompt="a", max_tokens=200)
    assert provider.requests == []


def test_request_rate_limit_applies(proxy):
    secret = proxy.run("keys", "create", "slow", "--rpm", "1").stdout.strip()
    client = proxy.create_client(secret)
    wait_until(lambda: client.get("/v1/models").is_success)
    started_minute = time.time() // 60
    statuses = [client.post("/v1/moderations", json={"input": "a"}).status_code for _ in range(4)]
    assert 1 <= statuses.count(200) <= 1 + time.time() // 60 - started_minute
    assert set(statuses) == {200, 429}


@pytest.mark.parametrize(
    ("path", "arguments", "expected_usd"),
    [
        ("/completions", {"json": {"model": "gpt-3.5-turbo-instruct", "prompt": "a"}}, 0.0025),
        ("/images/generations", {"json": {"model": "gpt-image-1", "prompt": "a"}}, 0.027),
        (
            "/audio/transcriptions",
            {"data": {"model": "whisper-1"}, "files": {"file": AUDIO_FILE}},
            0.006,
        ),
        ("/batches/batch_1/cancel", {}, 0),
    ],
)
def test_reported_usage_is_recorded(proxy, path, arguments, expected_usd):
    response = proxy.create_client(CLIENT_KEY).post(f"/v1{path}", **arguments).raise_for_status()
    assert read_entry(proxy, response).cost_usd == pytest.approx(expected_usd)


def test_explain_shows_relayed_request(proxy):
    response = proxy.http.get("/v1/files")
    read_entry(proxy, response)
    assert "passthrough" in proxy.run("explain", response.headers["x-tierwise-id"]).stdout


def test_passthrough_is_off_by_default(provider, tmp_path):
    model = {"url": f"{provider.url}/a/v1", "model": "a", "price": {"input": 0, "output": 0}}
    with Proxy(tmp_path, {"models": {"large": model}}) as proxy:
        assert proxy.post(model="gpt-4o").status_code == 404
        with pytest.raises(openai.NotFoundError, match="needs `passthrough`"):
            proxy.openai.files.list()
    assert not any(
        request.method == "POST" or "files" in request.path for request in provider.requests
    )


def test_missing_account_key_prevents_start(provider, tmp_path):
    model = {"url": provider.url, "model": "a", "price": {"input": 0, "output": 0}}
    account = {"url": provider.url, "key_env": "ABSENT_API_KEY"}
    write_config(tmp_path, {"models": {"large": model}, "passthrough": account})
    result = run_tierwise("serve", "--port", "0", cwd=tmp_path)
    assert result.returncode == 2
    assert "passthrough.key_env: the environment variable ABSENT_API_KEY" in result.stderr


def test_idempotency_key_is_scoped_to_the_client_key(proxy, provider):
    for name in ("granted", "granted", "also-granted"):
        create_openai(proxy, name).files.list(extra_headers={"idempotency-key": "1"})
    first, repeated, other = (r.headers["idempotency-key"] for r in provider.requests)
    assert first == repeated != other
