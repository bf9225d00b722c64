"""One proxy whose routes audit every request, with a judge in each dialect."""

import pytest

from tests.dialects.vendors import APIS, VendorResponse
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedUpstream

AUDIT_ALL = {"rate": 1, "compare": "judge"}
PRESETS = ("openai", "openrouter", "gemini")


def build_config(upstream):
    models, routes = {}, {}
    for api in APIS:
        for role, price in (("small", 0.1), ("large", 2), ("judge", 1), ("monitor", 0)):
            models[f"{role}-{api}"] = upstream.build_model(f"{role}-{api}", price, api=api)
    for provider in PRESETS:
        name = f"judge-{provider}"
        models[name] = upstream.build_model(
            name, provider=provider, api="chat", key_env="VENDOR_KEY"
        )
    models["small-openrouter"] = models["judge-openrouter"] | {"model": "small-openrouter"}

    def build_route(api, judge, **audit):
        signal = {"type": "monitor", "model": f"monitor-{api}"}
        audit = AUDIT_ALL | {"judge": f"judge-{judge}", **audit}
        return build_gated_route(
            0.5, signal, f"small-{api}", f"large-{api}", audit=audit, on_breach="alert"
        )

    for api in APIS:
        routes[api] = build_route(api, api)
        routes[f"{api}-observe"] = routes[api] | {"mode": "observe", "learning_cap": 1000}
        for judge in (*APIS, *PRESETS):
            routes[f"{api}-judge-{judge}"] = build_route(api, judge)
    routes["foreign-reference"] = build_route("chat", "chat", reference="large-messages")
    routes["openrouter"] = build_gated_route(
        cheap="small-openrouter", last="large-chat", audit={"rate": 1e-12}
    )
    routes["templated"] = {"tiers": [{"model": "large-responses", "template": {"system": "Hi."}}]}
    return {"models": models, "routes": routes}


@pytest.fixture(scope="package")
def _servers(tmp_path_factory):
    with ScriptedUpstream() as upstream:
        directory, config = tmp_path_factory.mktemp("proxy"), build_config(upstream)
        with Proxy(directory, config, VENDOR_KEY="sk-vendor-0123456789") as proxy:
            yield upstream, proxy


@pytest.fixture
def upstream(_servers):
    upstream = _servers[0]
    upstream.reset()
    for api in APIS:
        upstream.set_script(f"small-{api}", VendorResponse("It is in the north"))
        upstream.set_script(f"large-{api}", VendorResponse("It lies northwards"))
        upstream.set_script(f"monitor-{api}", VendorResponse('{"probability": 0.9}'))
    for judge in (*APIS, *PRESETS):
        upstream.set_script(
            f"judge-{judge}", VendorResponse('{"reason": "Same.", "verdict": "agree"}')
        )
    return upstream


@pytest.fixture
def proxy(_servers, upstream):
    return _servers[1]
