import json

import pytest

from tests.lab.simulated import build_config, simulate_rows, write_rows
from tests.support.proxy import write_config
from tierwise.config.load import ConfigSource

LOGPROB = "--signal", "logprob"


def read_certified_groups(directory, name="certificate.json"):
    return json.loads((directory / name).read_text())["certificate"]["groups"]


def corrupt_responses(rows, model, group=None):
    for row in rows:
        if group in (None, row["group"]):
            row["answers"][model] |= {"text": "3", "correct": False}
    return rows


@pytest.fixture
def reuse_certificate(run_cli, tmp_path):
    traces = write_rows(tmp_path / "shop.jsonl", simulate_rows(900, gold=False))
    run_cli("certify", traces, "--tiers", "small,large", *LOGPROB, "-o", "old.json")

    def run_reuse(name, rows, *options, status=0):
        arguments = "--tiers", "middle,large", "--reuse", "old.json", *options
        return run_cli("certify", write_rows(tmp_path / name, rows), *arguments, status=status)

    return run_reuse


def test_certified_threshold_meets_tolerance(reuse_certificate, tmp_path):
    # Serving 0.9 and above disagrees 2.2% of the time, and 0.7 and above 6.8%.
    assert read_certified_groups(tmp_path, "old.json")[""]["thresholds"]["small"] == pytest.approx(
        0.9
    )


def test_certify_rejects_insufficient_examples(run_cli, tmp_path):
    traces = write_rows(tmp_path / "t.jsonl", simulate_rows(50, gold=False))
    assert "68 labels" in run_cli("certify", traces, "--tiers", "small,large", *LOGPROB, status=1)
    assert not (tmp_path / "certificate.json").exists()


@pytest.mark.parametrize(("metric", "status"), [("regression", 0), ("disagreement", 1)])
def test_better_responses_are_losses_only_under_disagreement(run_cli, tmp_path, metric, status):
    rows = simulate_rows(600, gold=False)
    for index, row in enumerate(rows):
        row["reference"] = "large"
        row["answers"]["small"] |= {"agrees": index % 3 > 0, "better": index % 3 == 0}
    route = {
        "tiers": [{"model": "small", "signal": "logprob"}, "large"],
        "audit": {"metric": metric},
    }
    write_config(tmp_path, build_config("http://localhost/v1", {"auto": route}))
    traces = write_rows(tmp_path / "t.jsonl", rows)
    output = run_cli("certify", traces, "-c", "tierwise.yaml", status=status)
    assert f"for {metric} of at most 5%" in output
    if metric == "regression":
        certified = read_certified_groups(tmp_path)[""]
        assert certified["disagreements"] == 0 < certified["better"]


def test_grouped_certification_excludes_failing_group(run_cli, tmp_path):
    rows = simulate_rows(1500, gold=False)
    for row in rows[::50]:
        row["group"] = "tax"
    traces = write_rows(tmp_path / "t.jsonl", corrupt_responses(rows, "small", "tax"))
    options = "--tiers", "small,large", *LOGPROB, "--tolerance", 0.08, "--by-group"
    assert "above the tolerance on tax" in run_cli("certify", traces, *options)
    assert read_certified_groups(tmp_path).keys() == {"sales", "legal"}


def test_reuse_retests_thresholds_on_new_model(reuse_certificate, tmp_path):
    rows = simulate_rows(1200, 1, ("middle", "large"), gold=False)
    reuse_certificate("shop.jsonl", rows)
    assert read_certified_groups(tmp_path)[""]["thresholds"] == {"middle": pytest.approx(0.9)}
    assert "nothing is certified" in reuse_certificate(
        "shop.jsonl", corrupt_responses(rows, "middle"), status=1
    )


def test_cross_domain_reuse_requires_passing_gold_labels(reuse_certificate):
    rows = simulate_rows(1200, 1, ("middle", "large"), gold=False)
    assert "needs 32 tasks with gold answers" in reuse_certificate("law.jsonl", rows, status=2)
    reuse_certificate("law.jsonl", rows, "--domain", "shop")
    for row in rows:
        for response in row["answers"].values():
            response["correct"] = response["text"] == "7"
    reuse_certificate("law.jsonl", rows)
    shared_error_rows = corrupt_responses(corrupt_responses(rows, "middle"), "large")
    assert "nothing is certified" in reuse_certificate("law.jsonl", shared_error_rows, status=1)


def test_route_with_decider_is_swept_and_certified(run_cli, tmp_path):
    routes = {"auto": {"tiers": ["decider", {"model": "small", "signal": "logprob"}, "large"]}}
    write_config(tmp_path, build_config("http://localhost/v1", routes))
    traces = write_rows(tmp_path / "t.jsonl", simulate_rows(900, gold=False))
    sweep = json.loads(run_cli("sweep", traces, "-c", "tierwise.yaml", "--json"))
    assert sweep["tiers"] == ["small", "large"] and "`decider`" in sweep["notes"][0]
    run_cli("certify", traces, "-c", "tierwise.yaml")
    routes["auto"]["certificate"] = "certificate.json"
    write_config(tmp_path, build_config("http://localhost/v1", routes))
    config = ConfigSource().load_config()
    route = config.routes["auto"]
    assert route.certificate.binding == config.compute_binding(route)
    assert route.certificate.gates.keys() == {"small"}
