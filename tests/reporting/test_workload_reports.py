"""`tierwise workloads`, `tierwise status` and the workload metrics, over scripted models."""

import json
from itertools import count

import pytest
from msgspec.structs import replace

from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.scripted import ScriptedResponse
from tierwise.autopilot.learning.explanation import CandidateReport, CandidateStatus
from tierwise.autopilot.progress import RouteStatusCode
from tierwise.autopilot.state import Incident
from tierwise.cli.workloads import resolve_reference
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.reporting.exposition import build_fallback_samples
from tierwise.reporting.status import read_status
from tierwise.reporting.workload_summary import WorkloadFormatter, format_candidate
from tierwise.store import workloads

BILLING = "You answer billing \x1b[31m questions for the finance team. Reply with one number."
SHIPPING = "You estimate delivery times for parcels in the warehouse. Reply with one number."
TICKET_NUMBERS = count()


def create_config(upstream):
    return {
        "models": {
            "small": upstream.build_model("small", 0.1),
            "large": upstream.build_model("large", 2),
        },
        "routes": {
            "auto": {"tiers": ["small", "large"]},
            "fixed": build_gated_route(tolerance=0.1, audit={"rate": 1}),
        },
    }


def send_request(proxy, prompt):
    """Return the id of the request's workload."""
    question = f"What is 2 + 2? Ticket {next(TICKET_NUMBERS)}"
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
    response = proxy.http.post(
        "/v1/chat/completions", json={"model": "fixed", "messages": messages}
    )
    return response.raise_for_status().headers["x-tierwise-workload"]


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    """A proxy whose route `fixed` has a healthy billing workload and a shipping one in breach."""

    def discover_workload(prompt):
        workload_id = [send_request(proxy, prompt) for _ in range(5)][-1]
        return workload_id.startswith("w-") and workload_id

    def is_shipping_in_breach(status):
        for prompt in (BILLING, SHIPPING) * 3:
            send_request(proxy, prompt)
        states = {key: workload["state"] for key, workload in status["workloads"].items()}
        return states.get(proxy.shipping_id) == "breach"

    upstream.reset()
    for model in ("small", "large"):
        upstream.set_script(model, ScriptedResponse("4"))
    with Proxy(tmp_path_factory.mktemp("reports"), create_config(upstream)) as proxy:
        proxy.billing_id = wait_until(lambda: discover_workload(BILLING))
        proxy.shipping_id = wait_until(lambda: discover_workload(SHIPPING))
        upstream.set_script(
            "small",
            lambda received: ScriptedResponse(
                "5" if received.body["messages"][0]["content"] == SHIPPING else "4"
            ),
        )
        proxy.wait_for_status(is_shipping_in_breach, "fixed")
        yield proxy


@pytest.fixture(scope="module")
def config(upstream):
    return Config.model_validate(create_config(upstream))


def run_command(proxy, *arguments):
    result = proxy.run(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_commands_accept_prefixes_and_names_and_escape_excerpts(proxy):
    run_command(proxy, "workloads", "rename", proxy.billing_id[:-2], "invoices")
    details = run_command(proxy, "workloads", "show", "invoices")
    assert details.startswith(f"{proxy.billing_id} (invoices): ")
    assert "You answer billing \\x1b[31m questions" in details
    assert "\x1b" not in details
    assert "0% worse, 0% better" in details

    bypass = json.loads(run_command(proxy, "workloads", "bypass", "invoices", "--json"))
    assert (bypass["route"], bypass["id"]) == ("fixed", proxy.billing_id)
    listed = json.loads(run_command(proxy, "workloads", "list", "--route", "fixed", "--json"))
    states = {workload["name"]: workload["state"] for workload in listed}
    assert (states["invoices"], states[proxy.shipping_id]) == ("bypassed", "breach")
    assert "no longer bypassed" in run_command(proxy, "workloads", "resume", "invoices")

    overview = " ".join(run_command(proxy, "status").split())
    assert "You have 2 prompts. 1 (" in overview
    assert f"{proxy.shipping_id}: Audits found losses above the tolerance of 10%." in overview
    assert "invoices" not in proxy.admin.get("/metrics").text


def test_unknown_route_is_a_usage_error(proxy):
    result = proxy.run("workloads", "list", "--route", "missing")
    assert (result.returncode, "one of auto, fixed" in result.stderr) == (2, True)


def test_metrics_separate_workloads_and_contain_no_prompt(proxy):
    def get_values(name, **labels):
        return [
            proxy.get_metric(f"tierwise_workload_{name}", route="fixed", workload=key, **labels)
            for key in (proxy.billing_id, proxy.shipping_id)
        ]

    assert get_values("breach") == [0, 1]
    assert get_values("state", state="breach") == [None, 1]
    assert all(value > 0 for value in get_values("served_total", tier="small"))
    billing, shipping = get_values("regression_ratio", bound="estimate")
    assert (billing, shipping > 0.1) == (0, True)
    assert [proxy.get_metric("tierwise_breach", route=r) for r in ("auto", "fixed")] == [0, 1]
    assert proxy.get_metric("tierwise_regression_ratio", route="fixed", bound="estimate") > 0
    assert "billing" not in proxy.admin.get("/metrics").text


def test_last_known_state_reports_only_open_incidents(proxy, config):
    with proxy.database.open_connection() as connection:
        states = {name: workloads.read_record(connection, name).managed for name in config.routes}
    expected = [
        ("breach", {"route": "fixed"}, 1),
        ("workload_breach", {"route": "fixed", "workload": proxy.shipping_id}, 1),
    ]
    assert list(build_fallback_samples(config, states)) == expected
    states["auto"].state.incident = Incident(0, "disagreement", [])
    assert list(build_fallback_samples(config, {"auto": states["auto"]})) == [
        ("breach", {"route": "auto"}, 1)
    ]


def create_candidate(status, **fields):
    report = CandidateReport("small", status, 200, 24, 4, 0.1, 0.16, 0.9, None, None)
    return replace(report, **fields)


def test_overview_of_200_workloads_is_bounded_and_starts_with_breaches(proxy, config):
    status = read_status(proxy.database, config).routes["fixed"]
    template = status.workloads[proxy.billing_id]

    def create_workload(index):
        state, candidate = RouteStatusCode.BYPASSED, CandidateStatus.TOO_MANY_LOSSES
        if index < 50:
            state, candidate = RouteStatusCode.OK, CandidateStatus.CERTIFIED
        return replace(
            template,
            name=f"prompt-{index}-" + "x" * 60,
            state=RouteStatusCode.BREACH if index >= 198 else state,
            baseline_usd=status.cost_usd.top_tier_only / 200,
            candidates=(create_candidate(candidate),),
        )

    status.workloads = {f"w-{index}": create_workload(index) for index in range(200)}
    formatter = WorkloadFormatter(config, "auto", status)
    assert formatter.format_opening() == (
        "You have 200 prompts. 2 (1.0% of the bill) are in breach. 50 (25% of the bill) now run on "
        "small at 1/20 of the price, certified to a tolerance of 10%. "
        "148 (74% of the bill) stay on large."
    )
    lines = list(formatter.format_overview())
    assert len(lines) < 30
    assert max(map(len, lines)) <= 120
    assert next(line for line in lines if "prompt-" in line).startswith("  prompt-198-")
    assert "  and 190 more, with 95% of the bill: `tierwise workloads list --route 'auto'`" in lines
    assert sum("prompt-" in line for line in formatter.format_list()) == 200


@pytest.mark.parametrize(
    ("candidate", "expected_ending"),
    [
        (
            create_candidate(CandidateStatus.TOO_MANY_LOSSES),
            "10% (24 worse and 4 better of 200). It would pass at a tolerance of 16% and save 90%.",
        ),
        (
            create_candidate(CandidateStatus.TESTING, examples_needed=120, requests_needed=1200),
            "About 1,200 more requests should certify it.",
        ),
        (create_candidate(CandidateStatus.TOO_COSTLY, saving=-0.2), "and cost 20% more."),
        (create_candidate(CandidateStatus.LOSES_RARE_CLASS), "of 200). It would save 90%."),
        (create_candidate(CandidateStatus.TESTING, examples=0), "small: no example yet."),
    ],
)
def test_candidate_text_states_what_would_certify_it(candidate, expected_ending):
    assert format_candidate(candidate).endswith(expected_ending)


NAMES = {
    ("auto", "w-12ab"): "",
    ("auto", "w-12cd"): "w-12a",
    ("auto", "unmatched"): "",
    ("other", "unmatched"): "",
}


@pytest.mark.parametrize(
    ("reference", "expected_id"), [("w-12ab", "w-12ab"), ("w-12c", "w-12cd"), ("w-12a", "w-12cd")]
)
def test_exact_reference_takes_precedence_over_prefix(reference, expected_id):
    assert resolve_reference(NAMES, reference) == ("auto", expected_id)


@pytest.mark.parametrize(
    ("reference", "expected_message"),
    [
        ("w-12", "matches 2 workloads.*longer prefix"),
        ("unmatched", "set --route"),
        ("", "no workload matches"),
        ("\x1b[2J", r"no workload matches `\\x1b"),
    ],
)
def test_ambiguous_or_unknown_reference_is_rejected(reference, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        resolve_reference(NAMES, reference)
