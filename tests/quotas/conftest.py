"""Two replicas on one PostgreSQL and one Redis."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.redis_server import RedisServer
from tests.support.scripted import ScriptedUpstream
from tierwise.core.client import ApiClient
from tierwise.reporting.key_status import read_spending
from tierwise.store import keys

RARE_AUDITS = {"rate": 1e-12}
OPERATOR_KEYS = {"TIERWISE_API_KEY": "operator", "TIERWISE_ADMIN_KEY": "admin"}


class KeyClient:
    """A client with its own key, which calls the replicas round-robin."""

    def __init__(self, replicas, **key_settings):
        self.name, self.database = f"key-{secrets.token_hex(4)}", replicas[0].database
        self.secret = keys.create_key(
            self.database, ApiClient(self.name, **key_settings), time.time()
        )
        self.clients = [replica.create_client(self.secret) for replica in replicas]
        self._request_count = 0

    def wait_for_key(self):
        for client in self.clients:
            wait_until(lambda client=client: client.get("/v1/models").is_success)
        return self

    def post(self, question="What is 2 + 2?", model="large", headers=None, **fields):
        self._request_count += 1
        body = {"model": model, "messages": [{"role": "user", "content": question}], **fields}
        client = self.clients[self._request_count % len(self.clients)]
        return client.post("/v1/chat/completions", json=body, headers=headers)

    def post_concurrently(self, count, **fields):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda _: self.post(**fields), range(count)))

    def get_status(self):
        return next(key for key in read_spending(self.database) if key.name == self.name)

    def wait_for_ledger(self, requests):
        """Return the key's status once `requests` are recorded and nothing is reserved."""

        def get_settled_status():
            key = self.get_status()
            return key.requests >= requests and not (key.budget and key.budget.reserved_usd) and key

        return wait_until(get_settled_status)


def build_config(upstream):
    models = {
        "free": upstream.build_model("free", 0),
        "small": upstream.build_model("small", 25),
        "large": upstream.build_model(
            "large", 250
        ),  # a thousandth of a dollar for each token written
    }
    routes = {
        "auto": build_gated_route(audit=RARE_AUDITS),
        "audited": build_gated_route(audit={"rate": 1}),
        "voted": build_gated_route(0.9, {"type": "vote"}, audit=RARE_AUDITS),
        "cached": build_gated_route(audit=RARE_AUDITS),
        "switched": build_gated_route(audit=RARE_AUDITS),
        "watched": build_gated_route(audit={"rate": 1}, on_breach="alert"),
    }
    cache = {"routes": ["cached", "switched", "watched"]}
    return {"models": models, "routes": routes, "cache": cache}


@pytest.fixture(scope="package")
def _cluster(tmp_path_factory, postgres):
    with ExitStack() as stack:
        upstream, redis = (
            stack.enter_context(ScriptedUpstream()),
            stack.enter_context(RedisServer()),
        )
        config = build_config(upstream) | {
            "database": postgres.create_database(),
            "redis": redis.url,
        }
        directory = tmp_path_factory.mktemp("replicas")
        replicas = [
            stack.enter_context(Proxy(directory, config, **OPERATOR_KEYS)) for _ in range(2)
        ]
        yield upstream, redis, replicas, config


@pytest.fixture
def upstream(_cluster):
    _cluster[0].reset()
    return _cluster[0]


@pytest.fixture
def redis(_cluster):
    return _cluster[1]


@pytest.fixture
def replicas(_cluster, upstream):
    for replica in _cluster[2]:
        wait_until(lambda replica=replica: replica.get_metric("tierwise_redis_down") == 0)
    return _cluster[2]


@pytest.fixture
def config(_cluster):
    return _cluster[3]


@pytest.fixture
def create_key_client(replicas):
    return lambda **key_settings: KeyClient(replicas, **key_settings).wait_for_key()
