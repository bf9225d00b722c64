"""Schemathesis against a real proxy: `python -m benchmarks.fuzz.api [SCHEMATHESIS [SECONDS]]`.

It runs with no key on SQLite and with keys on PostgreSQL, then with the databases swapped.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from aiohttp import web
from fastapi.openapi.utils import get_openapi

from tests.dialects.vendors import APIS, VendorResponse
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedUpstream
from tierwise.api.ui import data, labels

SIGNALS = dict(zip(APIS, ("logprob", "verbal", "stencil"), strict=True))


def build_config(upstream, database):
    models = {api: upstream.build_model(api, api=api, retries=0) for api in APIS}
    models["large"] = upstream.build_model("large", 2, retries=0)
    audited = {"audit": {"rate": 1}, "on_breach": "alert"}
    routes = {f"via-{api}": build_gated_route(0.5, SIGNALS[api], api, **audited) for api in APIS}
    routes["auto"] = {"tiers": ["chat", "large"]}
    for model in models:
        upstream.set_script(model, handle_request)
    return {"models": models, "routes": routes, "database": database, "cache": {"routes": ["auto"]}}


def handle_request(received):
    if received.request.path.endswith(("/embeddings", "_tokens")):
        return web.json_response({"data": [], "input_tokens": 1})
    return VendorResponse()


def build_openapi_schema(proxy, config):
    """Return the proxy's schema, with the dashboard's routes and the configured names."""
    schema = proxy.http.get("/openapi.json").json()
    hidden = get_openapi(title="", version="1", routes=[*data.router.routes, *labels.router.routes])
    schema["paths"] |= hidden["paths"]
    for operation in (
        operation for path in schema["paths"].values() for operation in path.values()
    ):
        for parameter in operation.get("parameters", ()):
            if parameter["name"] == "route":
                parameter["schema"] = {"enum": [*config["routes"]]}
        for body in operation.get("requestBody", {}).get("content", {}).values():
            if "model" in (fields := body["schema"]["properties"]):
                fields["model"] = {"enum": [*config["routes"], *config["models"]]}
    return schema


def run_schemathesis(program, seconds, database, with_keys):
    with tempfile.TemporaryDirectory() as directory, ScriptedUpstream() as upstream:
        config = build_config(upstream, database)
        keys = {"TIERWISE_ADMIN_KEY": "admin-key"} if with_keys else {}
        with Proxy(Path(directory), config, **keys) as proxy:
            headers = []
            if with_keys:
                output = proxy.run("keys", "create", "fuzz", "--budget", 10**6).stdout
                key = output.strip()
                headers = ["-H", f"x-api-key: {key}", "-H", "authorization: Bearer admin-key"]
            Path(directory, "api.json").write_text(json.dumps(build_openapi_schema(proxy, config)))
            options = ["-u", proxy.url, "-c", "not_a_server_error", "--max-time", seconds]
            options += ["--request-timeout", "30", "--suppress-health-check", "all", "--no-shrink"]
            options += ["--max-redirects", "0", "--phases", "examples,coverage,fuzzing"]
            result = subprocess.run([program, "run", "api.json", *options, *headers], cwd=directory)
            print(f"{len(upstream.received)} calls reached the upstream")
    return result.returncode


def main(program="schemathesis", seconds="60"):
    with Postgres() as postgres:
        cases = [(False, False), (True, True), (True, False), (False, True)]
        return max(
            run_schemathesis(
                program, seconds, postgres.create_database() if use_postgres else None, with_keys
            )
            for use_postgres, with_keys in cases
        )


sys.exit(main(*sys.argv[1:]))
