"""Real agents each finish a tool loop through the proxy, over each upstream dialect.

    python -m venv DIR/py
    DIR/py/bin/pip install openai-agents langchain langchain-openai langchain-anthropic
    npm install --prefix DIR/node @anthropic-ai/claude-code @openai/codex
    python -m benchmarks.agents.clients DIR

The upstream is scripted: it asks for a file, and repeats what the agent's tool read from it.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from tests.dialects.vendors import APIS, VendorResponse
from tests.support.proxy import Proxy, build_gated_route
from tests.support.scripted import ScriptedResponse, ScriptedUpstream

CODEX_SETTINGS = """\
model = "auto"
model_provider = "tierwise"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.tierwise]
name = "tierwise"
base_url = "{url}/v1"
wire_api = "responses"
stream_idle_timeout_ms = 20000
stream_max_retries = 0
"""
TELEMETRY_OPT_OUTS = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_AUTOUPDATER",
)


def build_commands(install_directory, url):
    programs, python = (
        install_directory / "node/node_modules/.bin",
        install_directory / "py/bin/python",
    )
    framework = [python, Path(__file__).with_name("frameworks.py")]
    return {
        "agents": [*framework, "agents", url],
        "langchain": [*framework, "langchain", url],
        "claude": [programs / "claude", "-p", "Read the note.", "--model", "auto"],
        "codex": [programs / "codex", "exec", "--skip-git-repo-check", "Read the note."],
    }


def build_reader_model(note, delay_s):
    """Return a step that reasons, reads `note` with an offered tool, and repeats its content."""
    secret = note.read_text()
    calls = {
        "lookup": {"path": str(note)},
        "Read": {"file_path": str(note)},
        "exec_command": {"cmd": f"cat {note}"},
    }

    def respond(received):
        if secret in json.dumps(received.body):
            return VendorResponse(f"It says {secret}", id_suffix="-2")
        tool_names = {
            tool.get("function", tool).get("name") for tool in received.body.get("tools", ())
        }
        tool_calls = [
            (name, json.dumps(arguments)) for name, arguments in calls.items() if name in tool_names
        ]
        return VendorResponse(
            "Reading.", calls=tool_calls, thinking="A file is needed", first_token_s=delay_s
        )

    return respond


def run_agent(command, url, home, secret):
    """Run `command` with telemetry disabled and none of this shell's settings or keys."""
    (home / "config.toml").write_text(CODEX_SETTINGS.format(url=url))
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)}
    variables |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "unused"}
    variables |= dict.fromkeys(TELEMETRY_OPT_OUTS, "1")
    result = subprocess.run(
        command,
        cwd=home,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    if result.returncode or f"It says {secret}" not in result.stdout:
        print(result.stdout[-2000:], result.stderr[-2000:], file=sys.stderr)
        return False
    return True


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("installed", type=Path, metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=build_commands(Path(), ""))
    parser.add_argument("--apis", nargs="+", choices=APIS, default=APIS)
    parser.add_argument("--delay", type=float, default=0, help="seconds of delay per tool call")
    options = parser.parse_args()
    results = [result for api in options.apis for result in run_agents(api, options)]
    return int(not all(results))


def run_agents(api, options):
    with tempfile.TemporaryDirectory() as directory, ScriptedUpstream() as upstream:
        home, secret = Path(directory), secrets.token_hex(8)
        (home / "note.txt").write_text(secret)
        model = build_reader_model(home / "note.txt", options.delay)
        models = {
            "small": upstream.build_model("small", 0, api=api),
            "monitor": upstream.build_model("monitor"),
        }
        models["large"] = upstream.build_model("large", api=api)
        route = build_gated_route(
            0.5, {"type": "monitor", "model": "monitor"}, audit={"rate": 1e-12}
        )
        with Proxy(home, {"models": models, "routes": {"auto": route}}) as proxy:
            commands = build_commands(options.installed.resolve(), proxy.url)
            for name, accepts_draft in product(options.only or commands, (True, False)):
                upstream.reset()
                upstream.set_script("small", model)
                upstream.set_script("large", model)
                upstream.set_script(
                    "monitor", ScriptedResponse(json.dumps({"probability": int(accepts_draft)}))
                )
                succeeded = run_agent(commands[name], proxy.url, home, secret)
                succeeded &= accepts_draft != bool(upstream.get_requests("large"))
                path_name = "accepted drafts" if accepts_draft else "escalated"
                print(
                    f"{name} over {api}, {path_name}: {'ok' if succeeded else 'FAILED'}", flush=True
                )
                yield succeeded


if __name__ == "__main__":
    sys.exit(main())
