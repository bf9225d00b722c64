"""The other gateways, each set up as a plain passthrough to the mock, with one worker."""

import json
import secrets
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from benchmarks.hop.installs import install_node_package, install_python_package, require_program
from benchmarks.hop.load import LoadTarget, build_auth_headers
from benchmarks.hop.process import LaunchSpec
from benchmarks.hop.workloads import STRONG
from tests.support.programs import find_free_port

VERSIONS = {"tensorzero": "2026.6.0", "smg": "1.13.0", "portkey": "1.15.2", "litellm": "1.116.0"}


def format_gateway_name(name: str) -> str:
    """Return `name` with its version. The version of nginx is that of the system's package."""
    return f"{name} {_read_nginx_version() if name == 'nginx' else VERSIONS.get(name, '')}".strip()


@cache
def _read_nginx_version() -> str:
    result = subprocess.run([require_program("nginx"), "-v"], capture_output=True, text=True)
    return result.stderr.partition("nginx/")[2].strip()


@dataclass(frozen=True)
class Peer:
    launch: LaunchSpec
    target: Callable[[int], LoadTarget]  # from the port that it listens on


def configure_nginx(mock_port: int) -> Peer:
    port = find_free_port()
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    configuration = f"""
        daemon off; worker_processes 1; pid nginx.pid;
        events {{ worker_connections 1000; }}
        http {{
            access_log off; keepalive_requests 100000000;
            client_max_body_size 32m; client_body_buffer_size 32m;
            {" ".join(f"{kind}_temp_path {kind};" for kind in temporary)}
            upstream mock {{
                server 127.0.0.1:{mock_port}; keepalive 64; keepalive_requests 100000000;
            }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://mock; proxy_http_version 1.1;
                    proxy_set_header Connection ""; proxy_buffering off; proxy_buffer_size 64k;
                    proxy_buffers 4 64k;
                }}
            }}
        }}
    """
    command = [require_program("nginx"), "-p", ".", "-c", "nginx.conf", "-e", "stderr"]
    return Peer(
        LaunchSpec(command, port, {"nginx.conf": configuration}), partial(LoadTarget, model=STRONG)
    )


def configure_tensorzero(mock_port: int) -> Peer:
    programs = install_python_package("tensorzero", "tensorzero", VERSIONS["tensorzero"])
    configuration = f"""
        [gateway]
        disable_pseudonymous_usage_analytics = true
        observability.enabled = false
        [models.{STRONG}]
        routing = ["mock"]
        [models.{STRONG}.providers.mock]
        type = "openai"
        model_name = "{STRONG}"
        api_base = "http://127.0.0.1:{mock_port}/v1"
        api_key_location = "none"
    """
    # The wheel holds the whole Rust gateway, which this call starts on a loopback port.
    script = (
        "import signal; from tensorzero.tensorzero import _start_http_gateway as start\n"
        "gateway = start(config_file='tensorzero.toml', clickhouse_url=None, postgres_url=None,"
        " valkey_url=None, async_setup=False)\n"
        "signal.pause()"
    )
    launch = LaunchSpec(
        [programs / "python", "-c", script],
        None,
        {"tensorzero.toml": configuration},
        {"TOKIO_WORKER_THREADS": "1", "RUST_LOG": "error"},
    )
    model = f"tensorzero::model_name::{STRONG}"
    return Peer(launch, partial(LoadTarget, model=model, prefix="/openai", relays_logprobs=False))


def configure_smg(mock_port: int) -> Peer:
    programs = install_python_package("smg", "smg", VERSIONS["smg"])
    port = find_free_port()
    command = (
        *(programs / "smg", "launch", "--backend", "openai", "--history-backend", "none"),
        *("--worker-urls", f"http://127.0.0.1:{mock_port}", "--log-level", "error"),
        # Without both host options, it listens on every address.
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(find_free_port())),
        "--disable-tokenizer-autoload",
    )
    launch = LaunchSpec(command, port, {}, {"TOKIO_WORKER_THREADS": "1"}, ready_path="/readiness")
    return Peer(launch, partial(LoadTarget, model=STRONG))


def configure_portkey(mock_port: int) -> Peer:
    # With any later @hono/node-server, every stream fails on Node 20.
    overrides = {"@hono/node-server": "1.13.8"}
    package = install_node_package("portkey", "@portkey-ai/gateway", VERSIONS["portkey"], overrides)
    port = find_free_port()
    # It has no option for the address that it listens on.
    loopback = """
        const { prototype } = require("node:net").Server;
        const { listen } = prototype;
        prototype.listen = function (port, ...rest) {
            return listen.call(this, port, "127.0.0.1", rest.find((x) => x instanceof Function));
        };
    """
    server = package / "build" / "start-server.js"
    command = (
        require_program("node"),
        "-r",
        "./loopback.cjs",
        server,
        f"--port={port}",
        "--headless",
    )
    headers = {
        **build_auth_headers("none"),
        "x-portkey-provider": "openai",
        "x-portkey-custom-host": f"http://127.0.0.1:{mock_port}/v1",
    }
    launch = LaunchSpec(command, port, {"loopback.cjs": loopback}, {"NODE_ENV": "production"})
    return Peer(launch, partial(LoadTarget, model=STRONG, headers=headers))


def configure_litellm(mock_port: int) -> Peer:
    programs = install_python_package("litellm", "litellm[proxy]", VERSIONS["litellm"])
    port = find_free_port()
    upstream = {
        "model": f"openai/{STRONG}",
        "api_base": f"http://127.0.0.1:{mock_port}/v1",
        "api_key": "none",
    }
    configuration = {"model_list": [{"model_name": STRONG, "litellm_params": upstream}]}
    # Each of these is otherwise downloaded at start-up.
    bundled = (
        *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"),
        *("BLOG_POSTS", "POLICY_TEMPLATES"),
    )
    environment = {f"LITELLM_LOCAL_{name}": "True" for name in bundled}
    environment |= {"LITELLM_TELEMETRY_DISABLED": "true", "LITELLM_LOG": "ERROR"}
    key = environment["LITELLM_MASTER_KEY"] = f"sk-{secrets.token_hex()}"
    options = ("--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port))
    files = {"litellm.yaml": json.dumps(configuration)}
    launch = LaunchSpec([programs / "litellm", *options], port, files, environment)
    return Peer(launch, partial(LoadTarget, model=STRONG, headers=build_auth_headers(key)))


PEERS = {
    "nginx": configure_nginx,
    "tensorzero": configure_tensorzero,
    "smg": configure_smg,
    "portkey": configure_portkey,
    "litellm": configure_litellm,
}
