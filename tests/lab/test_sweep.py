import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest
import yaml
from sklearn.metrics import brier_score_loss, roc_auc_score

import tierwise
from benchmarks.lab.choice import evaluate_splits
from tests.lab.simulated import build_config, simulate_rows, write_rows
from tests.support.proxy import write_config
from tests.support.recorded import get_recorded_path, load_recorded_rows
from tierwise.config.load import ConfigSource
from tierwise.lab.splits import compute_split_positions
from tierwise.lab.sweeping.outcomes import compute_error_rates
from tierwise.lab.sweeping.quality import measure_gate_quality
from tierwise.lab.sweeping.table import OutcomeTable
from tierwise.lab.tasks import EvaluationTask


@pytest.fixture
def traces(tmp_path):
    return write_rows(tmp_path / "traces.jsonl", simulate_rows(600))


def run_json_sweep(run_cli, traces, *options, tiers="small,large"):
    return json.loads(run_cli("sweep", traces, "--tiers", tiers, "--json", *options))


def test_frontier_matches_direct_computation_on_recorded_traces(run_cli):
    name, pair = "traces/mmlu-logprob", ("gpt-4o-mini", "gpt-4o")
    result = run_json_sweep(run_cli, get_recorded_path(name), tiers=",".join(pair))
    small, large = ([row["answers"][model] for row in load_recorded_rows(name)] for model in pair)
    scores = [math.exp(response["mean_logprob"]) for response in small]
    correct = [response["correct"] for response in small]
    assert result["auroc"] == pytest.approx(roc_auc_score(correct, scores))
    assert result["gates"][0]["brier"] == pytest.approx(brier_score_loss(correct, scores))
    assert len(result["frontier"]) > 10
    for point in result["frontier"]:
        cheap = [score >= point["threshold"] for score in scores]
        served = [a if is_cheap else b for a, b, is_cheap in zip(small, large, cheap, strict=True)]
        avoided_cost = sum(
            b["cost_usd"] for b, is_cheap in zip(large, cheap, strict=True) if is_cheap
        )
        drafts, baseline_cost = (
            sum(response["cost_usd"] for response in tier) for tier in (small, large)
        )
        assert point["served_share"] == pytest.approx(np.mean(cheap))
        assert point["accuracy"] == pytest.approx(np.mean([a["correct"] for a in served]))
        assert point["saving"] == pytest.approx((avoided_cost - drafts) / baseline_cost)


def test_selected_policy_meets_objective_on_holdout():
    held, saving = evaluate_splits(
        get_recorded_path("traces/mmlu-logprob"), ("gpt-4o-mini", "gpt-4o"), 100
    )
    assert held >= 85
    assert saving >= 0.42


@pytest.mark.parametrize(
    ("option", "value", "predicate"),
    [
        ("--keep", 0.9, lambda c: c["intervals"]["kept"]["value"] >= 0.9),
        ("--within", 0.08, lambda c: c["accuracy"] >= 0.89),
        ("--accuracy", 0.88, lambda c: c["accuracy"] >= 0.88),
        ("--budget", 0.4, lambda c: c["saving"] >= 0.6 and c["accuracy"] > 0.9),
        ("--tolerance", 0.1, lambda c: c["mistakes"]["false_stops"]["value"] <= 0.1),
    ],
)
def test_each_objective_is_met_with_positive_saving(run_cli, traces, option, value, predicate):
    chosen = run_json_sweep(run_cli, traces, option, value)["chosen"]
    assert chosen["feasible"] and chosen["held"] and predicate(chosen)
    assert 0.5 < chosen["saving_after_audits"] < chosen["saving"] < 0.9


def test_sweep_reports_infeasible_accuracy_objective(run_cli, traces):
    assert "No policy can be shown" in run_cli("sweep", traces, "--accuracy", 1)


def test_small_error_free_sample_selects_no_threshold(run_cli, tmp_path):
    rows = [row for row in simulate_rows(30) if all(a["correct"] for a in row["answers"].values())]
    assert (
        run_json_sweep(run_cli, write_rows(tmp_path / "few.jsonl", rows))["chosen"]["thresholds"]
        == {}
    )


def test_sweep_without_gold_reports_disagreement(run_cli, tmp_path):
    text = run_cli(
        "sweep",
        write_rows(tmp_path / "t.jsonl", simulate_rows(600, gold=False)),
        "--tiers",
        "small,large",
    )
    assert "cheap answers disagree with large" in text
    assert "ccuracy" not in text and "wrong," not in text


def test_sweep_ignores_row_order(run_cli, traces):
    before, rows = run_json_sweep(run_cli, traces)["chosen"], simulate_rows(600)
    random.Random(1).shuffle(rows)
    after = run_json_sweep(run_cli, write_rows(traces, rows))["chosen"]
    assert (after["threshold"], after["accuracy"]) == (before["threshold"], before["accuracy"])


def test_sweep_ignores_case_of_trace_keys_and_groups(run_cli, traces):
    before, rows = run_json_sweep(run_cli, traces, "--split-by", "group"), simulate_rows(600)
    for row in rows[::7]:
        row["GROUP"] = f" {row.pop('group').title()}"
        row["answers"]["small"] = {k.upper(): v for k, v in row["answers"]["small"].items()}
    assert run_json_sweep(run_cli, write_rows(traces, rows), "--split-by", "group") == before


def test_sweep_counts_tokens_for_unpriced_models(run_cli, traces):
    before, rows = run_json_sweep(run_cli, traces), simulate_rows(600)
    for row in rows:
        row["answers"]["small"]["cost_usd"] = None
    write_rows(traces, rows)
    unpriced = run_json_sweep(run_cli, traces)
    assert (unpriced["cost_unit"], unpriced["baselines"]["large alone"]["cost"]) == ("tokens", 100)
    saving = run_json_sweep(run_cli, traces, "--price", "small=0.1/0.1")["chosen"]["saving"]
    assert saving == pytest.approx(before["chosen"]["saving"])


def test_sweep_ranks_pairs_and_emits_valid_route(run_cli, tmp_path):
    rows = simulate_rows(900, models=("large", "middle", "small"))
    result = json.loads(run_cli("sweep", write_rows(tmp_path / "t.jsonl", rows), "--json"))
    ranked = [pair["tiers"] for pair in result["pairs"]]
    assert ranked == [["small", "large"], ["middle", "large"], ["small", "middle"]]
    write_config(
        tmp_path, build_config("http://localhost/v1", None) | yaml.safe_load(result["route"])
    )
    route = ConfigSource().load_config().routes["auto"]
    assert route.tiers[0].threshold == result["chosen"]["threshold"]
    assert route.tolerance >= result["chosen"]["disagreement"]["high"]


def test_sweep_reports_and_skips_invalid_rows(run_cli, traces):
    rows = simulate_rows(40)
    rows[2]["answers"]["small"]["cost_usd"] = "free"
    del rows[4]["answers"]["large"]
    text = run_cli("sweep", write_rows(traces, rows), "--tiers", "small,large")
    assert "traces.jsonl:3: the answer of small" in text
    assert "traces.jsonl:5: it has no answer from large" in text
    assert "38 tasks" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tiers smal,large", "did you mean small?"),
        ("--tiers small", "two tiers"),
        ("--tiers small,small", "different models"),
        ("--keep 98", "share from 0 to 1"),
        ("--keep 0.9 --budget 0.5", "only one of"),
        ("--signal luck", "write one of"),
        ("--signal verbal", "could score no draft"),
        ("--signal monitor", "lacks a call to small"),
        ("--signal absent.json", "cannot read the gate file"),
        ("--price small=1", "MODEL=IN/OUT"),
        ("--votes", "lacks samples"),
    ],
)
def test_sweep_reports_invalid_option(run_cli, traces, options, message):
    assert message in run_cli("sweep", traces, *options.split(), status=2)


def test_ranking_metrics_match_worked_example():
    good, last = np.array([1, 0, 1, 0], bool), np.ones(4, bool)
    result = measure_gate_quality(np.array([0.95, 0.55, 0.55, -np.inf]), good, last)
    assert (result.auroc.value, result.unscored) == (0.875, 1)
    assert result.ece == pytest.approx((0.05 + 2 * 0.05) / 3)
    assert result.aurc == pytest.approx((0 + 0.5 / 2 + 1 / 3 + 2 / 4) / 4)
    assert result.apgr == pytest.approx((0.25 + 0.625 + 0.875 + 1) / 4)
    assert measure_gate_quality(np.full(4, 0.5), good, last).apgr == 0.5


def test_error_rates_use_their_own_denominators():
    good = np.array([[1, 0, 0, 1, 0, 0], [1, 1, 0, 1, 1, 0]], bool)
    score = np.array([[1, 1, 1, 0, 0, 0]] * 2, float)
    error_rates = compute_error_rates(OutcomeTable(("a", "b"), score, good, score, score), (0.5,))
    assert error_rates.false_stops.value == 2 / 3
    assert error_rates.stops_below_sufficient.value == 1 / 4
    assert error_rates.needless_escalations.value == 1 / 6
    assert (error_rates.rescue_rate.value, error_rates.shared_errors.value) == (1 / 2, 2 / 4)


def test_split_keeps_document_or_group_together():
    tasks = [EvaluationTask(id=str(n), document=str(n % 5), group=str(n % 3)) for n in range(30)]
    assert [len(set(compute_split_positions(tasks, by))) for by in ("document", "group")] == [5, 3]


def test_voting_gains_accuracy_and_stops_early(run_cli, tmp_path):
    rng = random.Random(0)
    pools = [[rng.choice("777779") for _ in range(9)] for _ in range(60)]
    rows = [
        {"prompt": f"How many? ({n})", "samples": [{"text": t, "correct": t == "7"} for t in pool]}
        for n, pool in enumerate(pools)
    ]
    result = json.loads(
        run_cli("sweep", write_rows(tmp_path / "t.jsonl", rows), "--votes", "--json")
    )
    results_by_rule = {rule_result["rule"]: rule_result for rule_result in result["voting"]}
    assert results_by_rule["single"]["accuracy"] == np.mean([pool[0] == "7" for pool in pools])
    assert results_by_rule["fixed 9"]["accuracy"] == np.mean(
        [pool.count("7") > 4 for pool in pools]
    )
    assert 3 < results_by_rule["lead 3"]["samples"] < 6


def test_python_api_matches_cli_and_imports_lazily(run_cli, traces):
    result = tierwise.sweep(traces, ["small", "large"], objective=tierwise.Objective("keep", 0.9))
    assert (
        result.chosen.saving == run_json_sweep(run_cli, traces, "--keep", 0.9)["chosen"]["saving"]
    )
    check = "import sys, tierwise.cli; assert not {'numpy', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
