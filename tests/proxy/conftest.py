"""One proxy for the tests that need no state of their own."""

import pytest

from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedUpstream

PROVIDER_KEY = "sk-provider-secret/0123456789"
RARE_AUDITS = {"rate": 1e-12}


@pytest.fixture(scope="package")
def _servers(tmp_path_factory):
    with ScriptedUpstream() as upstream:
        models = {
            "small": upstream.build_model("small", 0.1),
            "middle": upstream.build_model("middle", 0.5),
            "large": upstream.build_model("large", 2, key_env="PROVIDER_KEY", retries=1),
            **{
                name: upstream.build_model(name, 0.1)
                for name in ("no-logprobs", "broken", "limited")
            },
            "slow": upstream.build_model("slow", 2, timeout_s=2),
        }
        three_tier_route = build_gated_route(audit=RARE_AUDITS)
        three_tier_route["tiers"].insert(
            1, {"model": "middle", "signal": "logprob", "threshold": 0.5}
        )
        routes = {
            "auto": build_gated_route(audit=RARE_AUDITS),
            "audited": build_gated_route(audit={"rate": 1}, on_breach="alert"),
            "three": three_tier_route,
            "free": build_gated_route(
                0.5, {"type": "free_gate", "pin": "qwen2.5-1.5b"}, audit=RARE_AUDITS
            ),
            "timing-out": build_gated_route(last="slow", audit=RARE_AUDITS),
            **{
                f"via-{m}": build_gated_route(cheap=m, audit=RARE_AUDITS)
                for m in ("no-logprobs", "broken", "limited")
            },
        }
        config = {"models": models, "routes": routes, "limits": {"body_mb": 1}}
        with Proxy(tmp_path_factory.mktemp("proxy"), config, PROVIDER_KEY=PROVIDER_KEY) as proxy:
            yield upstream, proxy


@pytest.fixture
def upstream(_servers):
    _servers[0].reset()
    return _servers[0]


@pytest.fixture
def proxy(_servers, upstream):
    return _servers[1]
