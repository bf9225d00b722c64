"""Opens the released gate files, certificate file and traces with the current code."""

import json

import pytest

import tierwise
from tests.stored_formats.comparison import assert_contains
from tests.stored_formats.installation import FIXTURE_DIRECTORY, Installation, read_fixture

EXPECTED = json.loads(read_fixture("expected/files.json"))


@pytest.fixture(scope="module")
def proxy(model_server, tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("gates"), "gates.yaml", model_server.url)
    with installation.serve("--no-worker") as proxy:
        yield proxy


@pytest.fixture
def installation(model_server, tmp_path):
    installation = Installation(tmp_path, "lab.yaml", model_server.url)
    installation.extract_fixture("traces.jsonl.gz")
    return installation


@pytest.mark.parametrize("route", EXPECTED["decisions"])
def test_file_makes_the_released_decisions(proxy, route):
    decisions = [
        proxy.get_decision({"model": route, "messages": [{"role": "user", "content": prompt}]})
        for prompt in EXPECTED["prompts"]
    ]
    assert_contains(decisions, EXPECTED["decisions"][route])


def test_sweeps_of_the_traces_match_for_each_gate_file(installation):
    sweep = ["sweep", "traces.jsonl", "--tiers", "small,large", "--tolerance", "0.2"]
    commands = {signal: [*sweep, "--signal", signal] for signal in EXPECTED["sweeps"]}
    assert_contains(installation.run_json_commands(commands), EXPECTED["sweeps"])


def test_python_api_sweeps_the_traces():
    result = tierwise.sweep(
        FIXTURE_DIRECTORY / "traces.jsonl.gz",
        ["small", "large"],
        signal="logprob",
        objective=tierwise.Objective("tolerance", 0.2),
    )
    expected = EXPECTED["sweeps"]["logprob"]["chosen"]
    assert result.chosen.threshold == pytest.approx(expected["threshold"])
    assert result.chosen.saving == pytest.approx(expected["saving"])


def test_certify_accepts_the_preflight_file(installation):
    options = ["-c", "tierwise.yaml", "--preflight", "gates/preflight.json", "-o", "new.json"]
    installation.run_commands(["certify", "traces.jsonl", *options])
    certificate = json.loads((installation.directory / "new.json").read_text())["certificate"]
    expected = json.loads(read_fixture("gates/preflight.json"))["preflight"]
    assert_contains(certificate["gates"]["small"]["preflight"], expected)


def test_eval_resumes_from_its_cache_without_calling_a_model(installation, model_server):
    (installation.directory / "traces.jsonl").unlink()
    installation.extract_fixture("tasks.jsonl.gz")
    installation.extract_fixture("traces.jsonl.cache.gz")
    request_count = len(model_server.requests)
    installation.run_commands(["eval", "tasks.jsonl"])
    assert len(model_server.requests) == request_count

    def parse_traces(text):
        return {trace["id"]: trace for trace in map(json.loads, text.splitlines())}

    assert_contains(
        parse_traces((installation.directory / "traces.jsonl").read_text()),
        parse_traces(read_fixture("traces.jsonl.gz")),
    )
