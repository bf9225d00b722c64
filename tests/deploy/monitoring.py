"""Prometheus and Alertmanager on loopback, with the shipped rules and configuration.

Only intervals, addresses and the secrets directory differ.
"""

import re
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import yaml

from tests.support.programs import find_free_port, require_program
from tests.support.proxy import Process, wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"

_INTERVALS = {
    "scrape_interval": "1s",
    "evaluation_interval": "500ms",
    "group_wait": "100ms",
    "group_interval": "1s",
    "for": "1s",
}


class MonitoringStack(ExitStack):
    def __init__(self, directory, replicas, admin_key, page_url):
        super().__init__()
        self._directory = directory
        self._prometheus, self._alertmanager = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
        self._http = httpx.Client(trust_env=False, verify=False, timeout=60)
        directory.mkdir()
        (directory / "tierwise_admin_key").write_text(admin_key)
        (directory / "page_url").write_text(page_url)
        for file in (*DEPLOY.glob("prometheus/*.yml"), DEPLOY / "alertmanager/alertmanager.yml"):
            text = file.read_text().replace("/run/secrets", str(directory))
            for key, interval in _INTERVALS.items():
                text = re.sub(rf"\b{key}: \w+$", f"{key}: {interval}", text, flags=re.M)
            (directory / file.name).write_text(
                text.replace("alertmanager:9093", self._alertmanager)
            )
        config = yaml.safe_load((directory / "prometheus.yml").read_text())
        [job] = config["scrape_configs"]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{item.port}" for item in replicas]}]
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))

    def start(self):
        self._start_server(
            "prometheus-alertmanager",
            self._alertmanager,
            "--config.file=alertmanager.yml",
            "--storage.path=silences",
            "--cluster.listen-address=",
        )
        self._start_server(
            "prometheus", self._prometheus, "--config.file=prometheus.yml", "--storage.tsdb.path=db"
        )

    def _start_server(self, name, address, *options):
        listen = f"--web.listen-address={address}"
        server = self.enter_context(
            Process(self._directory, listen, *options, command=[require_program(name)])
        )

        def is_ready():
            assert server.process.poll() is None, server.log
            with suppress(httpx.TransportError):
                return self._http.get(f"http://{address}/-/ready").is_success

        wait_until(is_ready)

    def query_instant(self, query):
        return [float(matches["value"][1]) for matches in self._run_query("query", query=query)]

    def query_range(self, query, start, end):
        matches = self._run_query("query_range", query=query, start=start, end=end, step=1)
        return [float(value) for series in matches for _, value in series["values"]]

    def _run_query(self, path, **fields):
        response = self._http.post(f"http://{self._prometheus}/api/v1/{path}", data=fields)
        assert response.is_success, (fields, response.text)
        return response.json()["data"]["result"]
