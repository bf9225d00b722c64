import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.scripted import LOW_LOGPROB, ScriptedFailure, ScriptedResponse
from tierwise.core.client import ApiClient
from tierwise.core.ids import get_first_id_at
from tierwise.store import keys

KEYS = {"TIERWISE_API_KEY": "client-key", "TIERWISE_ADMIN_KEY": "admin-key"}


@pytest.fixture(scope="module")
def replicas(upstream, postgres, tmp_path_factory):
    models = {name: upstream.build_model(name, retries=0) for name in ("small", "large", "broken")}
    routes = {
        name: build_gated_route(audit={"rate": 1e-12}) for name in ("auto", "counted", "raced")
    }
    config = {"models": models, "routes": routes}
    variables = {**KEYS, "TIERWISE_DATABASE": postgres.create_database()}
    upstream.set_script(
        "small",
        lambda received: (
            ScriptedResponse(logprob=LOW_LOGPROB)
            if received.question == "hard"
            else ScriptedResponse()
        ),
    )
    upstream.set_script("broken", ScriptedFailure())
    with (
        Proxy(tmp_path_factory.mktemp("one"), config, **variables) as one,
        Proxy(tmp_path_factory.mktemp("other"), config, "--no-worker", **variables) as other,
    ):
        yield one, other


@pytest.fixture
def proxy(replicas):
    return replicas[0]


def post_feedback(proxy, completion, correct):
    body = {"id": completion.headers["x-tierwise-id"], "correct": correct}
    return proxy.http.post("/v1/feedback", json=body)


@pytest.mark.parametrize("stream", [False, True])
def test_other_replica_accepts_feedback_immediately_after_response(replicas, stream):
    one, other = replicas
    completion = one.post(stream=stream)
    assert post_feedback(other, completion, False).json() == {
        "id": completion.headers["x-tierwise-id"],
        "correct": False,
    }
    assert one.wait_for_details(completion).feedback is False


def test_latest_feedback_counts_once_and_does_not_affect_estimates(proxy):
    cheap, escalated = proxy.post(model="counted"), proxy.post("hard", "counted")
    for completion, correct in [(cheap, True), (cheap, True), (cheap, False), (escalated, True)]:
        post_feedback(proxy, completion, correct).raise_for_status()
    status = proxy.get_status("counted")
    assert status["feedback"] == {
        "large": {"correct": 1, "wrong": 0},
        "small": {"correct": 0, "wrong": 1},
    }
    assert status["true_error"] is None and status["disagreement"] is None
    assert "small: 0 correct, 1 wrong (self-selected" in proxy.run("status").stdout


def test_concurrent_feedback_counts_once(replicas):
    completion = replicas[0].post(model="raced")
    replicas[0].wait_for_details(completion)
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda n: post_feedback(replicas[n % 2], completion, n % 3 == 0), range(24)
        )
        assert {response.status_code for response in responses} == {200}
    last = replicas[0].wait_for_details(completion).feedback
    assert replicas[0].get_status("raced")["feedback"] == {
        "small": {"correct": int(last), "wrong": int(not last)}
    }


def test_feedback_requires_key_of_original_request(proxy):
    completion = proxy.post()
    request_id = proxy.wait_for_details(completion).request.id
    body = {"id": request_id, "correct": True}
    for key in (None, "wrong", KEYS["TIERWISE_ADMIN_KEY"]):
        assert proxy.create_client(key).post("/v1/feedback", json=body).status_code == 401
    other = proxy.create_client(keys.create_key(proxy.database, ApiClient("other"), time.time()))
    wait_until(lambda: other.get("/v1/models").is_success)
    assert other.post("/v1/feedback", json=body).status_code == 404
    assert proxy.wait_for_details(completion).feedback is None
    asked = {"model": "auto", "messages": [{"role": "user", "content": "Hello"}]}
    body["id"] = other.post("/v1/chat/completions", json=asked).headers["x-tierwise-id"]
    assert other.post("/v1/feedback", json=body).status_code == 200


@pytest.mark.parametrize(
    "request_id", [get_first_id_at(1.7e9) + "0" * 16, "chatcmpl-1", "tw_\u0000"]
)
def test_unknown_id_error_names_source_of_ids(proxy, request_id):
    response = proxy.http.post("/v1/feedback", json={"id": request_id, "correct": True})
    assert response.status_code == 404
    assert "x-tierwise-id" in response.json()["error"]["message"]


def test_failed_request_rejects_feedback(proxy):
    response = post_feedback(proxy, proxy.post(model="broken"), False)
    assert (response.status_code, response.json()["error"]["code"]) == (409, "not_answered")


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b'{"id": "x", "correct": "false"}', 400, "correct"),
        (b'{"id": "x"}', 400, "correct"),
        (b'{"id": "x", "correct": true, "comment": "lost"}', 400, "comment"),
        (b'{"id": "\xff", "correct": true}', 400, "Invalid body"),
        (b"[" * 4000, 400, "Invalid body"),
        (b" " * 5000, 413, "4096"),
    ],
    ids=["string", "absent", "extra", "not-utf-8", "nested", "large"],
)
def test_invalid_body_is_rejected_with_cause(proxy, body, status, named):
    response = proxy.http.post("/v1/feedback", content=body)
    assert response.status_code == status
    assert named in response.json()["error"]["message"]
