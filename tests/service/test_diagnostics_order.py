import asyncio

from tests.support.scripted import ScriptedResponse, ScriptedUpstream
from tierwise.config.schema import Config
from tierwise.service.diagnostics import run_diagnostics
from tierwise.upstream import prices
from tierwise.upstream.client import Upstream


def test_price_catalog_loads_before_any_probe_starts(monkeypatch, tmp_path):
    events, execute_call = [], Upstream.execute_call

    def record_probe(*arguments):
        events.append("probe")
        return execute_call(*arguments)

    monkeypatch.setattr(Upstream, "execute_call", record_probe)
    monkeypatch.setattr(prices, "find_listing", lambda *_: events.append("catalog"))
    with ScriptedUpstream() as upstream:
        upstream.set_script("healthy", ScriptedResponse())
        model = upstream.build_model("healthy", 1)
        models = {"healthy": model, "unpriced": model | {"price": None}}
        config = Config.model_validate({"models": models, "database": f"sqlite:///{tmp_path}/db"})
        grades = {result.subject: result.grade for result in asyncio.run(run_diagnostics(config))}
    assert events[:2] == ["catalog", "probe"]
    assert (grades["model healthy"], grades["model unpriced"]) == ("ok", "FAIL")
