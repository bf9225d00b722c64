import json
import signal

import pytest

from tests.lab import log_samples
from tests.lab.simulated import build_config, write_rows
from tests.support.proxy import Process, wait_until, write_config
from tests.support.scripted import LOW_LOGPROB, ScriptedFailure, ScriptedResponse


@pytest.fixture
def configure(upstream, tmp_path):
    def write_route(first_tier="small"):
        models = {
            "small": upstream.build_model("small", 0.1),
            "large": upstream.build_model("large", retries=0),
        }
        write_config(
            tmp_path, {"models": models, "routes": {"auto": {"tiers": [first_tier, "large"]}}}
        )

    upstream.reset()
    write_route()
    return write_route


@pytest.fixture
def tasks(tmp_path, configure):
    rows = [{"id": n, "prompt": f"What is {n} + 1?", "gold": n + 1} for n in range(30)]
    return write_rows(tmp_path / "tasks.jsonl", rows)


def read_trace_rows(directory):
    return [json.loads(line) for line in (directory / "traces.jsonl").read_text().splitlines()]


def test_eval_grades_responses_against_gold_and_reference(run_cli, upstream, tmp_path, configure):
    upstream.set_script("small", ScriptedResponse("5", LOW_LOGPROB))
    (tmp_path / "t.csv").write_text(
        '\ufeffSums\r\nQuestion;Answer\r\nWhat is 2 + 2?;4\r\n"open;1\r\n;9\r\nWhat is 2 + 3?;5\r\n'
    )
    output = run_cli("eval", "t.csv")
    assert "t.csv:4: a quoted cell" in output and "t.csv:5: it has no `prompt`" in output
    graded = [
        (a["small"]["correct"], a["large"]["correct"], a["small"]["agrees"])
        for a in (trace["answers"] for trace in read_trace_rows(tmp_path))
    ]
    assert graded == [(False, True, False), (True, False, False)]
    assert read_trace_rows(tmp_path)[0]["answers"]["small"]["mean_logprob"] == LOW_LOGPROB


@pytest.mark.parametrize(("metric", "is_better"), [("regression", True), ("disagreement", False)])
def test_eval_records_better_responses_under_regression(
    run_cli, upstream, tmp_path, metric, is_better
):
    def prefer_cheap_response(received):
        responses = json.loads(received.question)
        better = "answer_1" if "Paris" in str(responses["answer_1"]) else "answer_2"
        return ScriptedResponse(json.dumps({"verdict": "disagree", "better": better}))

    upstream.reset()
    upstream.set_script("small", ScriptedResponse("Start in Paris, and then take a train south."))
    upstream.set_script("large", ScriptedResponse("There are many places that you could visit."))
    upstream.set_script("middle", prefer_cheap_response)
    route = {"tiers": ["small", "large"], "audit": {"judge": "middle", "metric": metric}}
    write_config(tmp_path, build_config(upstream.url, {"auto": route}))
    rows = [{"id": n, "prompt": f"Plan a trip of {n} days."} for n in range(4)]
    run_cli("eval", write_rows(tmp_path / "tasks.jsonl", rows))
    drafts = [trace["answers"]["small"] for trace in read_trace_rows(tmp_path)]
    assert [(d["agrees"], d.get("better", False)) for d in drafts] == [(False, is_better)] * 4


def test_eval_estimates_cost_and_runs_generated_tasks(run_cli, upstream, tmp_path, configure):
    assert "120 tasks for small, large: about $0.2" in run_cli("eval", "--dry-run")
    assert not upstream.received
    run_cli("eval", "--limit", 6)
    assert len(read_trace_rows(tmp_path)) == 6


def test_eval_stops_at_spend_cap_and_resumes_from_cache(run_cli, upstream, tmp_path, tasks):
    output = run_cli("eval", tasks, "--max-usd", 0.001, "--max-tokens", 30, status=4)
    spent = (
        len(upstream.get_requests("large")) * 104e-6 + len(upstream.get_requests("small")) * 10.4e-6
    )
    assert "spend cap" in output and 0.0007 < spent <= 0.001
    assert 0 < len(read_trace_rows(tmp_path)) < 30
    run_cli("eval", tasks, "--max-tokens", 30)
    assert [trace["id"] for trace in read_trace_rows(tmp_path)] == list(map(str, range(30)))
    assert len(upstream.received) == 60


def build_long_response(token_count):
    """Build a step that writes `token_count` tokens unless the request's limit is lower."""

    def build_response(received):
        count = min(received.body.get("max_tokens", token_count), token_count)
        usage = {"prompt_tokens": 10, "completion_tokens": count}
        return ScriptedResponse(usage=usage, finish="length" if count < token_count else "stop")

    return build_response


@pytest.mark.parametrize("cap_usd", [0.001, 0.05, 0.2])
def test_spend_cap_holds_without_token_limit(run_cli, upstream, tmp_path, tasks, cap_usd):
    upstream.set_script("large", ScriptedResponse(), build_long_response(10_000))
    run_cli("eval", tasks, "--max-usd", cap_usd, status=4)
    limits = [request.body.get("max_tokens", 10_000) for request in upstream.get_requests("large")]
    assert limits and sum(10e-6 + 4e-6 * min(limit, 10_000) for limit in limits[1:]) <= cap_usd
    upstream.set_script("large", build_long_response(10_000))
    run_cli("eval", tasks)
    finishes = [trace["answers"]["large"].get("finish") for trace in read_trace_rows(tmp_path)]
    assert finishes == [None] * 30


@pytest.mark.parametrize(("model_limit", "status"), [(8192, 0), (0, 1)])
def test_rejected_limit_is_lowered_and_never_removed(run_cli, upstream, tasks, model_limit, status):
    def check_limit(received):
        is_rejected = received.body.get("max_tokens", 0) > model_limit
        return (
            ScriptedFailure(400, "max_tokens is too large") if is_rejected else ScriptedResponse()
        )

    upstream.set_script("large", check_limit)
    run_cli("eval", tasks, "--limit", 1, "--max-usd", 0.2, status=status)
    limits = [request.body["max_tokens"] for request in upstream.get_requests("large")]
    assert max(limits) * 4e-6 < 0.2 and limits[-1] == (4096 if status else 8192)


def test_eval_sends_logged_requests_with_their_parameters(run_cli, upstream, tmp_path, configure):
    inputs, outputs = log_samples.build_batch_rows()
    paths = write_rows(tmp_path / "in.jsonl", inputs), write_rows(tmp_path / "out.jsonl", outputs)
    run_cli("eval", *paths, "--concurrency", 1)
    for received, row in zip(upstream.get_requests("large"), inputs, strict=True):
        assert row["body"].items() <= received.body.items()


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_eval_resumes_after_interrupt_or_crash(
    run_cli, upstream, tmp_path, tasks, signal_number, status
):
    upstream.set_script("large", *[ScriptedResponse()] * 10, ScriptedResponse(delay_s=60))
    with Process(tmp_path, "eval", tasks, "--concurrency", 1) as evaluation:
        wait_until(lambda: len(upstream.get_requests("large")) == 11)
        evaluation.process.send_signal(signal_number)
        assert evaluation.process.wait(60) == status
    upstream.reset()
    run_cli("eval", tasks)
    assert (len(read_trace_rows(tmp_path)), len(upstream.received)) == (30, 40)


def test_eval_omits_failed_tasks_and_aborts_on_outage(run_cli, upstream, tmp_path, tasks):
    upstream.set_script(
        "large",
        ScriptedFailure(413, "too long"),
        ScriptedResponse(),
        ScriptedFailure(413, "too long"),
    )
    output = run_cli("eval", tasks, "--concurrency", 1, status=1)
    assert (
        "task 0: large failed" in output
        and "too long" in output
        and "20 of them in a row" in output
    )
    assert (
        [trace["id"] for trace in read_trace_rows(tmp_path)],
        len(upstream.get_requests("large")),
    ) == (
        ["1"],
        22,
    )


def test_eval_does_not_overwrite_unrelated_file(run_cli, tasks):
    before = tasks.read_text()
    assert "exists" in run_cli("eval", tasks, "-o", tasks, status=2)
    assert tasks.read_text() == before


@pytest.mark.parametrize(
    ("name", "steps", "score", "calls"),
    [
        (
            "monitor",
            [ScriptedResponse(), ScriptedResponse('{"reason": "", "probability": 0.75}')],
            0.75,
            2,
        ),
        ("verbal", [ScriptedResponse("4\nCONFIDENCE: 0.6")], 0.6, 1),
        (
            "vote",
            [
                ScriptedResponse("9"),
                ScriptedResponse("4"),
                ScriptedResponse("4"),
                ScriptedResponse("4"),
                ScriptedResponse("4"),
            ],
            0.8,
            5,
        ),
    ],
)
def test_sweep_includes_cost_of_recorded_signal_calls(
    run_cli, upstream, tasks, configure, name, steps, score, calls
):
    configure({"model": "small", "signal": name})
    upstream.set_script("small", *steps * 2)
    run_cli("eval", tasks, "--limit", 2, "--concurrency", 1)
    options = "-c", "tierwise.yaml", "--labels", "reference", "--json"
    [point] = json.loads(run_cli("sweep", "traces.jsonl", *options))["frontier"]
    assert (point["threshold"], point["accuracy"]) == (score, 1)
    assert point["cost"] == pytest.approx(calls * 10.4e-6, rel=0.15)


def test_eval_makes_one_call_per_sample(run_cli, upstream, tmp_path, tasks):
    upstream.set_script(
        "small", ScriptedResponse("1"), ScriptedResponse("2"), ScriptedResponse("3")
    )
    run_cli("eval", tasks, "--limit", 1, "--samples", 3)
    small = read_trace_rows(tmp_path)[0]["answers"]["small"]
    assert [(a["text"], a["correct"]) for a in (small, *small["samples"])] == [
        ("1", True),
        ("2", False),
        ("3", False),
    ]


@pytest.mark.parametrize("models", [["small", "large"], ["large"]])
def test_eval_records_model_tiers_of_route_with_decider(run_cli, upstream, tmp_path, tasks, models):
    write_config(tmp_path, build_config(upstream.url, {"auto": {"tiers": ["decider", *models]}}))
    run_cli("eval", tasks, "--limit", 4)
    assert [list(trace["answers"]) for trace in read_trace_rows(tmp_path)] == [models] * 4
    assert len(upstream.received) == 4 * len(models)
