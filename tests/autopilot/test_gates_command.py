"""The `gates` command, on a database that a simulated route has filled."""

import pytest
import yaml
from typer.testing import CliRunner

from tests.autopilot.traffic import OVERCONFIDENT, generate_traffic, run_until_certified
from tierwise.autopilot.state import StepResult
from tierwise.cli.gates import command
from tierwise.config.load import ConfigSource, get_database_url
from tierwise.core.errors import UsageError
from tierwise.store import routes
from tierwise.store.engine.migrate import open_database

MODEL = {
    "url": "http://127.0.0.1:9/v1",
    "model": "never-called",
    "price": {"input": 1, "output": 1},
}
AUTO = {"tiers": [{"model": "small", "signal": "logprob"}, "large"], "tolerance": 0.2}


@pytest.fixture
def run_gates(tmp_path):
    """Runs the command beside a route with two versions. Keywords replace the file's routes."""
    file = tmp_path / "tierwise.yaml"

    def write_config(route_settings):
        models = {"small": MODEL, "large": MODEL}
        file.write_text(yaml.safe_dump({"models": models, "routes": route_settings}))

    def run_command(*arguments, **route_settings):
        write_config(route_settings or {"auto": AUTO})
        arguments = [*arguments, "-c", str(file)]
        return CliRunner().invoke(command, arguments, catch_exceptions=False).stdout

    write_config({"auto": AUTO})
    config, simulation = ConfigSource(file).load_config(), run_until_certified()
    simulation.binding = config.compute_binding(config.routes["auto"])
    simulation.serve_cases(generate_traffic(2000), until="certified")
    simulation.serve_cases(generate_traffic(5000, small=OVERCONFIDENT), until="breach")
    simulation.serve_cases(generate_traffic(2000), until="certified")
    with open_database(get_database_url(config)).begin_transaction() as connection:
        routes.lock_route(connection, "auto")
        routes.save_step(
            connection,
            "auto",
            StepResult(simulation.state, simulation.plan, (), simulation.versions),
        )
    return run_command


def parse_version_statuses(listing):
    return [line.split("(")[1].split(")")[0] for line in listing.splitlines() if line[0] != " "]


def test_versions_are_listed_pinned_unpinned_and_rolled_back(run_gates):
    listing = run_gates("list")
    assert parse_version_statuses(listing) == ["stale", "earlier", "current"]
    assert "small: logprob, held-out AUROC 0." in listing
    assert "Version 3 is pinned" in run_gates("pin", "3")
    assert "Version 2 is pinned" in run_gates("rollback")
    assert parse_version_statuses(run_gates("list")) == ["stale", "pinned", "earlier"]
    run_gates("unpin")
    assert parse_version_statuses(run_gates("list")) == ["stale", "current", "earlier"]


def test_invalid_command_reports_cause_and_changes_nothing(run_gates):
    before = run_gates("list")
    for arguments, route_settings, cause in (
        (("pin", "9"), {}, "has no version 9"),
        (("pin", "1"), {}, "certified for other models"),
        (("unpin",), {}, "No version is pinned"),
        (("list", "--route", "atuo"), {}, "no route `atuo`; set --route to one of auto"),
        (("rollback",), {"auto": AUTO, "other": AUTO}, "set --route to one of auto, other"),
        (("rollback",), {"auto": AUTO | {"tolerance": 0.1}}, "not run with this configuration"),
        (("list",), {"auto": {"tiers": ["large"]}}, "none has versions"),
    ):
        with pytest.raises(UsageError, match=cause):
            run_gates(*arguments, **route_settings)
    assert run_gates("list") == before
