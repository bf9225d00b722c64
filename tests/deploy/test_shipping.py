"""The files in deploy/, against their own tools and schemas."""

import re
import subprocess
import sys
from itertools import pairwise

import kubernetes_validate
import pytest
import yaml

from deploy.grafana.generate import OUTPUT_DIRECTORY, render_dashboards
from tests.deploy.monitoring import DEPLOY, ROOT
from tests.support.programs import require_program
from tests.support.proxy import Proxy, run_tierwise, wait_until
from tierwise.config.load import ConfigSource

COMPOSE = ROOT / "docker-compose.yml"
SERVICES = yaml.safe_load(COMPOSE.read_text())["services"]
MANIFESTS = [
    manifest
    for name in yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    for manifest in yaml.safe_load_all((DEPLOY / name).read_text())
]


def assert_command_succeeds(*command):
    completed = subprocess.run(command, cwd=DEPLOY, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


def test_promtool_and_amtool_accept_rules_and_configuration():
    promtool = require_program("promtool")
    assert_command_succeeds(
        promtool, "check", "config", "--syntax-only", "prometheus/prometheus.yml"
    )
    assert_command_succeeds(
        promtool, "check", "rules", "prometheus/recording.yml", "prometheus/alerts.yml"
    )
    assert_command_succeeds(promtool, "test", "rules", "prometheus/rules.test.yaml")
    assert_command_succeeds(
        require_program("amtool"), "check-config", "alertmanager/alertmanager.yml"
    )


@pytest.mark.parametrize("file", ["docs/paging.md", "deploy/prometheus/rules.test.yaml"])
def test_every_alert_has_runbook_and_rule_test(file):
    def read_alert_names(path):
        return set(re.findall(r"Tierwise[A-Z]\w+", path.read_text()))

    assert read_alert_names(ROOT / file) == read_alert_names(DEPLOY / "prometheus/alerts.yml")


def test_dashboards_match_generator():
    committed = {file: file.read_text() for file in OUTPUT_DIRECTORY.iterdir()}
    assert committed == render_dashboards(), "run `python -m deploy.grafana.generate`"


def test_compose_file_matches_schema():
    assert_command_succeeds(
        sys.executable, "-m", "check_jsonschema", "--builtin-schema=compose-spec", COMPOSE
    )


def test_compose_has_no_default_secret_and_no_public_port():
    uses = re.findall(r"\$\{(\w+_(?:KEY|PASSWORD|URL))(..)", COMPOSE.read_text())
    assert len(dict(uses)) == 6
    assert {operator for _, operator in uses} == {":?"}
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert all(re.match(r"(\$\{\w+:-)?127\.0\.0\.1", port) for port in ports)


def test_compose_proxy_requires_client_key(tmp_path):
    arguments = [re.sub(r"\$\{\w+:-(.*)\}", r"\1", word) for word in SERVICES["proxy"]["command"]]
    database = f"sqlite:///{tmp_path}/tierwise.db"
    completed = run_tierwise(
        *arguments, cwd=DEPLOY / "config", OPENAI_API_KEY="unused", TIERWISE_DATABASE=database
    )
    assert (completed.returncode, "no client key" in completed.stderr) == (2, True)


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_manifests_match_schemas(manifest):
    assert kubernetes_validate.validate(manifest, "1.33", strict=True) == "1.33"


def test_termination_grace_period_covers_drain():
    pod = MANIFESTS[0]["spec"]["template"]["spec"]
    lame_duck_s = int(dict(pairwise(pod["containers"][0]["args"]))["--lame-duck"])
    drain_s = ConfigSource(DEPLOY / "config/tierwise.yaml").load_config().limits.drain_s
    assert pod["terminationGracePeriodSeconds"] >= lame_duck_s + drain_s + 10


def test_lame_duck_is_unready_and_serves_with_connection_close(configured, tmp_path):
    with Proxy(tmp_path, configured(), "--lame-duck", 600) as proxy:
        assert "connection" not in proxy.post().headers
        proxy.process.terminate()
        wait_until(lambda: proxy.admin.get("/readyz").status_code == 503)
        wait_until(lambda: proxy.post().raise_for_status().headers.get("connection") == "close")
        assert proxy.post().status_code == proxy.admin.get("/healthz").status_code == 200
        proxy.process.kill()
