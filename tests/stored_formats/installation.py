"""A copy of the fixtures that is accessed only through the CLI and HTTP."""

import csv
import gzip
import io
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import psycopg

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
PLACEHOLDER_URL = "http://simulated.invalid/v1"
ADMIN_KEY = "simulated-admin-key"
TIMEOUT_S = 90


def read_fixture(name):
    content = (FIXTURE_DIRECTORY / name).read_bytes()
    return (gzip.decompress(content) if name.endswith(".gz") else content).decode()


def parse_sheet(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))


def wait_until(get_value, predicate, timeout_s=TIMEOUT_S):
    """Poll `get_value` and return the first value that satisfies `predicate`."""
    deadline = time.monotonic() + timeout_s
    while not predicate(value := get_value()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_s} s; last value: {value}")
        time.sleep(0.05)
    return value


class Installation:
    def __init__(self, directory, config_name, upstream_url, database_url=None):
        self.directory = directory
        self.database_url = database_url
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("TIERWISE_")
        }
        self.environment["TIERWISE_ADMIN_KEY"] = ADMIN_KEY
        if database_url:
            self.environment["TIERWISE_DATABASE"] = database_url
        shutil.copytree(FIXTURE_DIRECTORY / "gates", directory / "gates")
        config = read_fixture(config_name).replace(PLACEHOLDER_URL, upstream_url)
        (directory / "tierwise.yaml").write_text(config)

    def extract_fixture(self, name, output_name=None):
        content = gzip.decompress((FIXTURE_DIRECTORY / name).read_bytes())
        (self.directory / (output_name or name.removesuffix(".gz"))).write_bytes(content)

    def restore_database(self, source):
        if source == "export":
            self.run_commands(["import", FIXTURE_DIRECTORY / "export.jsonl.gz"])
        elif source == "sqlite":
            self.extract_fixture("sqlite.db.gz", "tierwise.db")
        else:
            with psycopg.connect(self.database_url) as connection:
                connection.execute(read_fixture("postgresql.sql.gz"))

    def count_rows(self, tables):
        with closing(
            psycopg.connect(self.database_url)
            if self.database_url
            else sqlite3.connect(self.directory / "tierwise.db")
        ) as connection:
            return {
                table: connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
                for table in tables
            }

    def run_commands(self, *commands):
        """Return the stdout of each command. A nonzero exit status fails the test."""
        result = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("command_runner.py")],
            input=json.dumps(commands, default=str),
            cwd=self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def run_json_commands(self, commands):
        """Run each value of `commands` with --json, and return the parsed outputs by key."""
        outputs = self.run_commands(*([*command, "--json"] for command in commands.values()))
        return dict(zip(commands, map(json.loads, outputs), strict=True))

    @contextmanager
    def serve(self, *options):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        log_path = self.directory / "serve.log"
        with (
            log_path.open("w") as log,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_S, trust_env=False
            ) as client,
            subprocess.Popen(
                [sys.executable, "-m", "tierwise", "serve", "--port", str(port), *options],
                cwd=self.directory,
                env=self.environment,
                stdout=log,
                stderr=log,
            ) as process,
        ):

            def is_ready():
                assert process.poll() is None, log_path.read_text()
                with suppress(httpx.TransportError):
                    return client.get("/readyz").is_success

            try:
                wait_until(is_ready, bool)
                yield ProxyClient(client)
            finally:
                process.terminate()
                try:
                    process.wait(TIMEOUT_S)
                finally:
                    process.kill()
        assert "Traceback" not in log_path.read_text(), log_path.read_text()


class ProxyClient:
    def __init__(self, client):
        self._client = client

    def post_json(self, body, key, path="/v1/chat/completions"):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return self._client.post(path, json=body, headers=headers)

    def get_decision(self, body, key=None):
        response = self.post_json(body, key)
        assert response.status_code == 200, response.text
        message = response.json()["choices"][0]["message"]
        score = response.headers.get("x-tierwise-score")
        return {
            "tier": response.headers["x-tierwise-tier"],
            "reason": response.headers["x-tierwise-reason"],
            "score": None if score is None else float(score),
            "content": message.get("content"),
            "tool_calls": [
                [call["function"]["name"], json.loads(call["function"]["arguments"])]
                for call in message.get("tool_calls") or ()
            ],
        }

    def get_route_statuses(self):
        headers = {"authorization": f"Bearer {ADMIN_KEY}"}
        response = self._client.get("/admin/status", headers=headers)
        return response.raise_for_status().json()["routes"]

    def wait_for_audits(self):
        """Return the route statuses once no audit is pending."""
        return wait_until(
            self.get_route_statuses,
            lambda routes: not any(route["audits"]["pending"] for route in routes.values()),
        )
