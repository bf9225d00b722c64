import json
import random

import pytest

from tests.lab.simulated import build_config, simulate_rows, write_rows
from tests.support.proxy import build_gated_route, write_config
from tierwise.config.load import ConfigSource
from tierwise.lab.replay import replay_draft
from tierwise.lab.traces import read_traces
from tierwise.signals.router import Router

PAIR = "--tiers", "small,large"


@pytest.fixture
def traces(tmp_path):
    return write_rows(tmp_path / "traces.jsonl", simulate_rows(400))


def load_signal(directory, kind):
    signal = {"type": kind, "file": "gate.json"}
    write_config(
        directory, build_config("http://localhost/v1", {"auto": build_gated_route(0.5, signal)})
    )
    return ConfigSource().load_config().routes["auto"].tiers[0].signal


@pytest.mark.parametrize(
    ("gate", "kind"),
    [
        ("free_gate", "free_gate"),
        ("router", "router"),
        ("tree", "router"),
        ("calibrated", "calibrated"),
    ],
)
def test_trained_gate_loads_and_sweep_excludes_training_tasks(
    run_cli, tmp_path, traces, gate, kind
):
    assert "Fitted on 280 tasks" in run_cli("train", traces, *PAIR, "--gate", gate)
    assert load_signal(tmp_path, kind).type == kind
    for arguments in ([*PAIR, "--signal", "gate.json"], ["-c", "tierwise.yaml"]):
        result = json.loads(run_cli("sweep", traces, *arguments, "--keep", 0.85, "--json"))
        assert result["rows"] == 120 and result["auroc"] > 0.8
        assert "file: gate.json" in result["route"]


def test_calibration_corrects_overconfident_score(run_cli, tmp_path):
    rows = simulate_rows(1200)
    for row in rows:
        row["answers"]["small"]["mean_logprob"] /= 100
    traces = write_rows(tmp_path / "t.jsonl", rows)
    run_cli("train", traces, *PAIR, "--gate", "calibrated")
    raw_ece, calibrated_ece = (
        json.loads(run_cli("sweep", traces, *PAIR, "--signal", signal, "--json"))["gates"][0]["ece"]
        for signal in ("logprob", "gate.json")
    )
    assert raw_ece > 0.15 and calibrated_ece < 0.06


def test_hybrid_router_preserves_member_veto(run_cli, tmp_path):
    rows = simulate_rows(100)
    for row in rows:
        row["answers"]["small"]["text"] += "\nCONFIDENCE: 0.9"
    rows[0]["answers"]["small"]["text"] = "CONFIDENCE: 1"
    traces = write_rows(tmp_path / "t.jsonl", rows)
    assert "needs a check" in run_cli("train", traces, *PAIR, "--gate", "hybrid", status=2)
    run_cli("train", traces, *PAIR, "--gate", "hybrid", "--signal", "verbal")
    vetoed, valid = (
        replay_draft(t, "small", load_signal(tmp_path, "router"))
        for t in read_traces(traces).rows[:2]
    )
    assert vetoed.score is None and valid.score > 0


def test_cross_validated_router_learns_groups_and_ignores_noise(run_cli, tmp_path):
    rows, rng = simulate_rows(400), random.Random(1)
    for accuracies, low, high in (((0.9, 0.3), 0.72, 1), ((0.6, 0.6), 0.4, 0.6)):
        for index, row in enumerate(rows):
            row["prompt"] = " ".join(f"w{rng.randrange(999)}" for _ in range(20))
            row["answers"]["small"] = {"correct": rng.random() < accuracies[index % 2]}
        result = json.loads(
            run_cli("sweep", write_rows(tmp_path / "t.jsonl", rows), *PAIR, "--json")
        )
        assert result["gates"][0]["cross_validated"] and low < result["auroc"] < high


def test_certificate_includes_trained_preflight(run_cli, tmp_path, traces):
    assert "no preflight would save" in run_cli(
        "train", traces, *PAIR, "--gate", "preflight", status=1
    )
    rows = simulate_rows(1900, gold=False)
    for row in rows[::2]:
        row["prompt"] += " Prove it." * 40
        row["answers"]["small"] |= {"text": "8", "mean_logprob": -2}
    assert "it skips" in run_cli("train", write_rows(traces, rows), *PAIR, "--gate", "preflight")
    options = "--signal", "logprob", "--tolerance", 0.15, "--preflight", "gate.json"
    run_cli("certify", traces, *PAIR, *options)
    gate, certificate_file = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("gate", "certificate")
    )
    assert certificate_file["certificate"]["gates"]["small"]["preflight"] == gate["preflight"]


def test_train_does_not_overwrite_unrelated_file(run_cli, traces):
    assert "no gate file" in run_cli(
        "train", traces, *PAIR, "--gate", "tree", "-o", traces, status=2
    )


def test_router_rejects_tree_with_unknown_feature():
    tree = {"feature": "luck", "up_to": 1, "then": 0, "otherwise": 1}
    with pytest.raises(ValueError, match="luck"):
        Router.model_validate({"fit": {"bias": 0, "tree": tree}})
