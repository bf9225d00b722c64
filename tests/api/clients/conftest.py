"""One proxy with a cheap and a strong model in each dialect, at different vendors."""

import sys

import pytest

from tests.dialects.vendors import APIS
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedUpstream

RARE_AUDITS, AUDIT_ALL = {"rate": 1e-12}, {"audit": {"rate": 1}, "on_breach": "alert"}
FIRST_TOKENS_SIGNAL = {"type": "logprob", "first_tokens": 2}

LENGTH_SIGNAL = {
    "type": "free_gate",
    "fit": {"tokens": {"mean": 0, "scale": 1, "weight": -0.01}, "bias": 3},
}
PROGRAM = """
import os, sys, time
prompt = sys.stdin.read()
if prompt == "fail": sys.exit(3)
if prompt == "hang": time.sleep(120)
print(os.environ.get("VENDOR_KEY") if prompt == "key" else prompt.upper())
"""


def _build_config(upstream):
    models, routes = {}, {}
    for api in APIS:
        cheap, last = f"small-{api}", f"large-{api}"
        models[cheap] = upstream.build_model(cheap, 0.1, api=api, url=f"{upstream.url}/cheap")
        models[last] = upstream.build_model(last, 2, api=api, key_env="VENDOR_KEY", retries=0)
        pair = {"cheap": cheap, "last": last}
        routes[api] = build_gated_route(
            0.5, {"type": "monitor", "model": "monitor"}, **pair, audit=RARE_AUDITS
        )
        routes[f"{api}-audited"] = routes[api] | AUDIT_ALL
        routes[f"{api}-logprob"] = build_gated_route(**pair, audit=RARE_AUDITS)
        routes[f"{api}-early"] = build_gated_route(
            signal=FIRST_TOKENS_SIGNAL, **pair, audit=RARE_AUDITS
        )
    program = {"api": "command", "command": [sys.executable, "-Sc", PROGRAM], "retries": 0}
    models |= {
        "monitor": upstream.build_model("monitor", 0),
        "sibling": upstream.build_model("sibling", 0.1, api="responses", key_env="VENDOR_KEY"),
        "program": program | {"model": "shout", "price": {"input": 1, "output": 1}},
    }
    # This preset's model is called through the client's own API, either Responses or Chat.
    models["sol"] = upstream.build_model("gpt-6.2-sol", 2, provider="openai", key_env="VENDOR_KEY")
    chat = {"cheap": "small-chat", "last": "large-chat"}
    routes |= {
        "siblings": build_gated_route(cheap="sibling", last="large-responses", audit=RARE_AUDITS),
        "mixed": build_gated_route(cheap="small-chat", last="large-responses", audit=RARE_AUDITS),
        "bypassed": routes["responses"] | {"mode": "bypass"},
        "observed": routes["responses"] | {"mode": "observe"},
        "last-tier-chat": build_gated_route(
            cheap="small-responses", last="large-chat", audit=RARE_AUDITS
        ),
        "two-apis": routes["chat"] | {"tiers": [routes["chat"]["tiers"][0], "sol"]},
        "by-length": build_gated_route(
            0.5, LENGTH_SIGNAL, "small-messages", "large-chat", audit=RARE_AUDITS
        ),
        "short-hold": build_gated_route(**chat, max_hold_s=0.2, audit=RARE_AUDITS),
        "early-audited": build_gated_route(signal=FIRST_TOKENS_SIGNAL, **chat, **AUDIT_ALL),
        "templated": {"tiers": [{"model": "large-chat", "template": {"system": "Be brief."}}]},
    }
    return {"models": models, "routes": routes}


@pytest.fixture(scope="package")
def _running(tmp_path_factory):
    with ScriptedUpstream() as upstream:
        directory, config = tmp_path_factory.mktemp("proxy"), _build_config(upstream)
        with Proxy(directory, config, VENDOR_KEY="sk-vendor-0123456789") as proxy:
            yield upstream, proxy


@pytest.fixture
def upstream(_running):
    _running[0].reset()
    return _running[0]


@pytest.fixture
def proxy(_running, upstream):
    return _running[1]
