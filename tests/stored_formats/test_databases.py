"""Opens the released databases and the released export with the current code.

The tests of one scenario share a proxy. Each one modifies different rows, and the fixtures read
the initial state before any test runs, so the test order does not matter.
"""

import json
from contextlib import suppress
from typing import NamedTuple

import pytest

from tests.stored_formats.comparison import assert_contains, find_differences
from tests.stored_formats.installation import Installation, parse_sheet, read_fixture, wait_until


class Scenario(NamedTuple):
    source: str
    engine: str


DATABASES = [Scenario("sqlite", "sqlite"), Scenario("postgresql", "postgresql")]
SERVED_SCENARIOS = [*DATABASES, Scenario("export", "postgresql")]
ALL_SCENARIOS = [*SERVED_SCENARIOS, Scenario("export", "sqlite")]
# An export omits client keys, and feedback requires the key that made the request.
requires_keys = pytest.mark.parametrize("scenario", DATABASES, ids="-to-".join, indirect=True)


@pytest.fixture(scope="module", params=SERVED_SCENARIOS, ids="-to-".join)
def scenario(request):
    return request.param


@pytest.fixture(scope="module")
def expected(scenario):
    # The export was made from the SQLite database, and never includes client keys.
    name = "postgresql" if scenario.source == "postgresql" else "sqlite"
    recorded = json.loads(read_fixture(f"expected/{name}.json"))
    return recorded | {"keys": [], "api_keys": {}} if scenario.source == "export" else recorded


@pytest.fixture(scope="module")
def installation(scenario, model_server, request, tmp_path_factory):
    database_url = None
    if scenario.engine == "postgresql":
        database_url = request.getfixturevalue("postgres").create_database()
    directory = tmp_path_factory.mktemp("database")
    installation = Installation(directory, "database.yaml", model_server.url, database_url)
    installation.restore_database(scenario.source)
    return installation


@pytest.fixture(scope="module")
def initial_state(installation, expected):
    """The output of the read-only commands, before a proxy has opened the database."""
    *outputs, sheet = installation.run_commands(
        ["status", "--json"],
        ["keys", "list", "--json"],
        *(["gates", "list", "--route", route, "--json"] for route in expected["versions"]),
        *(["explain", one["request"]["id"], "--json"] for one in expected["requests"].values()),
        ["labels", "export", "--route", "router"],
    )
    status, keys, *remaining = map(json.loads, outputs)
    route_count = len(expected["versions"])
    return {
        "status": status,
        "keys": keys,
        "versions": dict(zip(expected["versions"], remaining[:route_count], strict=True)),
        "requests": dict(zip(expected["requests"], remaining[route_count:], strict=True)),
        "sheet": parse_sheet(sheet),
    }


@pytest.fixture(scope="module")
def running_proxy(installation, initial_state):
    with installation.serve() as proxy:
        yield proxy


@pytest.fixture(scope="module")
def audited_state(running_proxy, installation, expected):
    """The state after the worker has completed the stored audits, before any new request."""
    running_proxy.wait_for_audits()
    # A route applies a completed audit asynchronously. The test reports any remaining difference.
    with suppress(TimeoutError):
        wait_until(
            running_proxy.get_route_statuses,
            lambda routes: not any(find_differences(routes, expected["routes_after_audits"])),
            timeout_s=15,
        )
    return {
        "routes": running_proxy.get_route_statuses(),
        "row_counts": installation.count_rows(expected["row_counts"]),
    }


@pytest.fixture(scope="module")
def proxy(running_proxy, audited_state):
    return running_proxy


@pytest.mark.parametrize("scenario", ALL_SCENARIOS, ids="-to-".join, indirect=True)
@pytest.mark.parametrize("section", ["status", "keys", "versions", "requests", "sheet"])
def test_commands_report_the_stored_data(initial_state, expected, section):
    assert_contains(initial_state[section], expected[section])


def test_startup_deletes_no_rows(audited_state, expected):
    assert audited_state["row_counts"] == expected["row_counts"]


def test_routes_continue_from_their_stored_state(audited_state, expected):
    assert_contains(audited_state["routes"], expected["routes_after_audits"])


def test_pending_audits_complete_with_the_released_verdicts(
    installation, initial_state, audited_state, expected
):
    expected_audits = expected["completed_audits"]
    pending = {name: initial_state["requests"][name] for name in expected_audits}
    assert {details["audit"]["result"] for details in pending.values()} == {"pending"}
    commands = {name: ["explain", details["request"]["id"]] for name, details in pending.items()}
    assert_contains(installation.run_json_commands(commands), expected_audits)


@pytest.mark.parametrize("route", ["router", "pinned", "support", "cached", "observed"])
def test_route_makes_the_released_decisions(proxy, expected, route):
    key, cases = expected["api_keys"].get("unlimited"), expected["decisions"][route]
    decisions = [proxy.get_decision(case["request"], key) for case in cases]
    assert_contains(decisions, [case["decision"] for case in cases])


@pytest.mark.parametrize("route", ["incident", "fixed_incident"])
def test_incident_stays_open(proxy, expected, route):
    for case in expected["decisions"][route]:
        decision = proxy.get_decision(case["request"], expected["api_keys"].get("unlimited"))
        assert (decision["tier"], decision["reason"]) == ("large", "breach")
    assert proxy.get_route_statuses()[route]["state"] == "breach"


def test_sheet_accepts_its_remaining_labels(installation, proxy, expected):
    rows = "".join(f"{row_id},{label}\n" for row_id, label in expected["remaining_labels"].items())
    (installation.directory / "labels.csv").write_text(f"row_id,correct\n{rows}")
    installation.run_commands(["labels", "import", "labels.csv"])
    true_error = proxy.get_route_statuses()["router"]["true_error"]
    assert true_error["labels"] == len(expected["sheet"])
    assert_contains(true_error, expected["final_true_error"])


@requires_keys
def test_stored_request_accepts_new_feedback(proxy, expected):
    body = {"id": expected["requests"]["feedback/incorrect"]["request"]["id"], "correct": True}
    response = proxy.post_json(body, expected["api_keys"]["unlimited"], "/v1/feedback")
    assert response.status_code == 200, response.text
    counts = expected["status"]["routes"]["router"]["feedback"]["small"]
    assert_contains(
        proxy.get_route_statuses()["router"]["feedback"]["small"],
        {"correct": counts["correct"] + 1, "wrong": counts["wrong"] - 1},
    )


@requires_keys
def test_keys_keep_their_permissions_and_spend(installation, proxy, expected):
    body = {"model": "large", "messages": [{"role": "user", "content": "Add 100 and 11."}]}
    api_keys = expected["api_keys"] | {"missing": None}
    assert {name: proxy.post_json(body, key).status_code for name, key in api_keys.items()} == {
        "unlimited": 200,
        "budgeted": 200,
        "monthly": 200,
        "exhausted": 429,
        "restricted": 404,
        "revoked": 401,
        "missing": 401,
    }

    def get_budgeted_key():
        [output] = installation.run_commands(["keys", "list", "--json"])
        return next(key for key in json.loads(output) if key["name"] == "budgeted")

    stored = next(key for key in expected["keys"] if key["name"] == "budgeted")
    updated = wait_until(
        get_budgeted_key,
        lambda key: (
            key["requests"] != stored["requests"]
            and key["budget"]["spent_usd"] != stored["budget"]["spent_usd"]
        ),
    )
    usage = proxy.post_json(body, api_keys["unlimited"]).json()["usage"]
    cost_usd = (2.5 * usage["prompt_tokens"] + 10 * usage["completion_tokens"]) / 1e6
    assert updated["requests"] == stored["requests"] + 1
    assert updated["spent_usd"] == pytest.approx(stored["spent_usd"] + cost_usd)
    assert updated["budget"]["spent_usd"] == pytest.approx(
        stored["budget"]["spent_usd"] + cost_usd, abs=1e-8
    )


def test_campaign_certifies_with_its_stored_training_examples(proxy, expected):
    stored = expected["status"]["routes"]["learning"]["learning"]
    # These requests are too few to certify a gate without the stored examples.
    assert len(expected["learning_requests"]) < stored["labels"] / 3
    for body in expected["learning_requests"]:
        proxy.get_decision(body, expected["api_keys"].get("unlimited"))
    status = wait_until(
        lambda: proxy.get_route_statuses()["learning"], lambda route: route["state"] != "learning"
    )
    assert status["state"] == "ok"
    assert_contains(status["learning"], {"campaign": stored["campaign"], "version": 1})
