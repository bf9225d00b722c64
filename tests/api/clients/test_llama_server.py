"""The three client APIs over SmolLM2 135M, through each of llama-server's own three."""

from tests.api.clients.sdks import send_request
from tests.dialects.vendors import APIS, PAIRS
from tests.real_models.llama import is_prepared, run_llama_server
from tests.support.programs import skip_missing_dependency
from tests.support.proxy import Proxy, build_gated_route

QUESTION = "What is the capital of France?"


def test_all_apis_return_same_response(tmp_path):
    if not is_prepared("135M"):
        skip_missing_dependency("llama.cpp with SmolLM2 (python -m tests.real_models.prepare)")
    with run_llama_server("135M", "--temp", "0") as url:
        model = {"provider": "llama.cpp", "url": url, "model": "m"}
        models = {api: model | {"api": api, "price": {"input": 0, "output": 0}} for api in APIS}
        route_settings = {"cheap": "chat", "last": "messages", "audit": {"rate": 1e-12}}
        early = {"type": "logprob", "first_tokens": 2}
        routes = {
            "held": build_gated_route(0.01, **route_settings),
            "early": build_gated_route(0.01, early, **route_settings),
        }
        with Proxy(tmp_path, {"models": models, "routes": routes}) as proxy:
            cases = [(c, model, True) for c in APIS for model in routes]
            cases += [(c, api, stream) for c, api in PAIRS if c != api for stream in (False, True)]
            for client, name, stream in cases:
                result = send_request(proxy, client, name, stream, QUESTION, limit=8)
                assert "Paris" in result.text, (client, name, stream)
                assert result.usage[0] > 8 >= result.usage[2] > 0
                assert result.route[1] == ("accepted" if name in routes else "direct")
