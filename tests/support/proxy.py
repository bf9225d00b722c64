"""Runs the real `tierwise` command, as a user would."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families
lazy import openai

from tests.support.programs import find_free_port
from tierwise.config.load import ConfigSource
from tierwise.reporting.request_report import read_request_report
from tierwise.store.engine.database import Database

TIERWISE = (sys.executable, "-m", "tierwise")


def wait_until(get_value, seconds=60):
    """Poll `get_value` for up to `seconds`, and return its first truthy value."""
    deadline = time.monotonic() + seconds
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.05)
    return value


def build_environment(**variables):
    """Return the environment without variables that select the developer's database or keys."""
    excluded_names = (
        "TIERWISE_DATABASE",
        "TIERWISE_REDIS",
        "TIERWISE_API_KEY",
        "TIERWISE_ADMIN_KEY",
    )
    inherited = {
        k: v
        for k, v in os.environ.items()
        if k not in excluded_names and not k.endswith("_API_KEY")
    }
    return (
        inherited | {"PYTHONWARNINGS": "error::DeprecationWarning,error::FutureWarning"} | variables
    )


def run_tierwise(*arguments, cwd=None, **variables):
    return subprocess.run(
        [*TIERWISE, *map(str, arguments)],
        cwd=cwd,
        env=build_environment(**variables),
        capture_output=True,
        text=True,
    )


def write_config(directory, config):
    (directory / "tierwise.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return directory / "tierwise.yaml"


def build_gated_route(threshold=0.8, signal="logprob", cheap="small", last="large", **settings):
    """A route with a fixed threshold."""
    return {"tiers": [{"model": cheap, "signal": signal, "threshold": threshold}, last], **settings}


class Process:
    """A long-running command in `directory`. Keyword arguments are environment variables."""

    def __init__(self, directory, *arguments, command=TIERWISE, **variables):
        self.directory, self.variables = directory, variables
        self._arguments = [*command, *map(str, arguments)]
        self._log_path = directory / f"{arguments[0]}-{id(self)}.log"

    def __enter__(self):
        with self._log_path.open("a") as log:
            self.process = subprocess.Popen(
                self._arguments,
                cwd=self.directory,
                env=build_environment(**self.variables),
                stdout=log,
                stderr=log,
            )
        return self

    def __exit__(self, error_type, *_):
        self.stop()
        if error_type is None:
            assert "Traceback" not in self.log, self.log
        else:
            print(self.log)

    @property
    def log(self):
        return self._log_path.read_text()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()


class Proxy(Process):
    """`tierwise serve` on a free port. `config` is written to `directory`/tierwise.yaml."""

    def __init__(self, directory, config, *options, **variables):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(directory, "serve", "--port", self.port, *options, **variables)
        if config:
            self.configure(config)

    def configure(self, config):
        write_config(self.directory, config)

    def __enter__(self):
        super().__enter__()
        self.http = self.create_client(self.variables.get("TIERWISE_API_KEY"))
        self.admin = self.create_client(self.variables.get("TIERWISE_ADMIN_KEY"))
        try:
            wait_until(self._is_ready)
        except BaseException:
            self.process.kill()
            raise
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def create_client(self, key=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )

    @cached_property
    def openai(self):
        key = self.variables.get("TIERWISE_API_KEY", "unused")
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def post(self, question="What is 2 + 2?", model="auto", **fields):
        body = {"model": model, "messages": [{"role": "user", "content": question}], **fields}
        return self.http.post("/v1/chat/completions", json=body)

    def get_status(self, route="auto"):
        return self.admin.get("/admin/status").raise_for_status().json()["routes"][route]

    def wait_for_status(self, predicate, route="auto", seconds=60):
        """Return the route's status once it satisfies `predicate`."""
        deadline = time.monotonic() + seconds
        while not predicate(status := self.get_status(route)):
            assert time.monotonic() < deadline, json.dumps(status, indent=1)
            time.sleep(0.1)
        return status

    def wait_for_audits(self, requests, route="auto"):
        """Return the route's status once `requests` are recorded and no audit is pending."""
        self.wait_for_status(lambda status: status["requests"] >= requests, route)
        return self.wait_for_status(lambda status: not status["audits"]["pending"], route)

    def get_metric(self, name, **labels):
        """The sum of the matching series; None if there is none."""
        text = self.admin.get("/metrics").raise_for_status().text
        values = [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    @cached_property
    def database(self):
        url = self.variables.get("TIERWISE_DATABASE")
        return Database(
            url or ConfigSource(self.directory / "tierwise.yaml").resolve_database_url()
        )

    def wait_for_details(self, response):
        """Return the request report for a response or an id, once its audit is not pending."""
        request_id = response if isinstance(response, str) else response.headers["x-tierwise-id"]

        def get_finished_report():
            value = read_request_report(self.database, request_id)
            return (
                value if value and not (value.audit and value.audit.result == "pending") else None
            )

        return wait_until(get_finished_report)

    def run(self, *arguments):
        """Run another `tierwise` command with the same directory and environment."""
        return run_tierwise(*arguments, cwd=self.directory, **self.variables)
